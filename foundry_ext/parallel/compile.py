"""Compile a model block by block, so that one graph serves all the layers that are alike."""

import inspect
import os
import shutil
import sys
import sysconfig
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.parallel.recompute import Forward, selective_checkpoint

CACHE_ARGUMENTS = ("cache", "past_key_values")  # transformers is moving from the second name to the first
_OPTIONS = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
CompileOptions = Mapping[str, Any]  # the keywords of torch.compile
_compiled_callers: dict[str, Forward] = {}


def usable_compile_config(compile_config: CompileOptions | None, device_type: str) -> CompileOptions | None:
    """The checked options of `torch.compile`; None, with a warning, where the run has to be eager."""
    if compile_config is None:
        return None
    options = dict(compile_config)
    _check(options)
    if device_type == "xla":
        if options:
            warnings.warn(
                "compile_config's options have no effect on XLA, which compiles the whole step.", stacklevel=2
            )
        return None
    if options.get("backend", "inductor") == "inductor" and (compiler := _missing_compiler(device_type)):
        warnings.warn(
            f"compile_config needs {compiler}, and none was found, so this run is not compiled. "
            "On Debian: apt install build-essential python3-dev. CXX and CC can name another compiler.",
            stacklevel=2,
        )
        return None
    return options


def compile_block(block: nn.Module, compile_config: CompileOptions, selective: bool = False) -> None:
    """Compile `block.forward` in place. Hooks, FSDP2's among them, stay outside the graph.

    Call this before anything else wraps `forward`, such as activation checkpointing: a wrapper made for
    one block would get a graph of its own. Generation runs eagerly, as its cache differs for every token
    and every layer. `selective` checkpointing goes inside the graph, where the compiler sees its choices.
    """
    options = dict(compile_config)
    for kind in {type(part) for part in block.modules() if "_kernel_funcs" in vars(part)}:
        # For kernels from the hub, which we don't use, this wrapper changes a global. Dynamo can't trace that
        # inside a checkpoint.
        if kind.forward.__code__.co_name == "new_forward":
            kind.forward = kind.forward.__wrapped__  # type: ignore[attr-defined]
    block.forward = _CompiledForward(block.forward, f"{_describe(block)} {options!r}", options, selective)


class _CompiledForward:
    """An object, not a closure, so that a deep copy of the block calls the copy's own `forward`."""

    def __init__(self, forward: Forward, kind: str, options: CompileOptions, selective: bool) -> None:
        self.__wrapped__, self.kind, self.options, self.selective = forward, kind, options, selective

    def __call__(self, *args: object, **kwargs: object) -> object:
        if any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS):
            return self.__wrapped__(*args, **kwargs)
        call = _call_selectively if self.selective and torch.is_grad_enabled() else _call
        kind = f"{self.kind} {call.__name__} grad={torch.is_grad_enabled()}"
        if kind not in _compiled_callers:
            _compiled_callers[kind] = torch.compile(_new_caller(call, len(_compiled_callers)), **self.options)
        forward = self.__wrapped__
        if isinstance(forward, types.MethodType):
            # Dynamo ties a graph to a bound method's identity, but only to the structure of a module.
            args, forward = (forward.__self__, *args), forward.__func__
        return _compiled_callers[kind](forward, args, kwargs)


def _call(forward: Forward, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return forward(*args, **kwargs)


def _call_selectively(forward: Forward, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return selective_checkpoint(forward, *args, **kwargs)


def _new_caller(call: Forward, number: int) -> Forward:
    """A copy of `call` that Dynamo sees as a function of its own.

    Dynamo allows a function eight graphs, and makes a size dynamic once it has seen two values. T5's
    encoder and decoder blocks share a `forward`, so they would use up the graphs and get slow dynamic ones.
    """
    name = f"call_block_{number}"
    return types.FunctionType(call.__code__.replace(co_name=name), call.__globals__, name)


def _describe(block: nn.Module) -> str:
    # Projections only: T5's first block also owns the position bias, but runs the same code as the rest.
    layers = [(name, module) for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    return (
        f"{type(block).__qualname__} {[(name, type(layer), *layer.weight.shape) for name, layer in layers]}"
    )


def _check(options: CompileOptions) -> None:
    for key in options:
        if key not in _OPTIONS:
            raise ConfigError(
                f"compile_config.{key} isn't an option of torch.compile.{nearest_hint(key, _OPTIONS)} "
                f"It takes: {', '.join(_OPTIONS)}."
            )
    try:
        torch.compile(_call, **options)  # Checks the values; nothing is compiled before the first call.
    except (RuntimeError, TypeError, AttributeError) as error:
        raise ConfigError(f"compile_config: {str(error).strip().splitlines()[0]}") from error


def _missing_compiler(device_type: str) -> str | None:
    # Debian's default scheme names /usr/local, and its headers are under /usr.
    folders = {sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")}
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return "the header Python.h"
    if device_type == "cpu":
        default = "clang++" if sys.platform == "darwin" else "g++"
        return None if shutil.which(os.environ.get("CXX", default)) else "a C++ compiler"
    # Triton builds its launchers with a C compiler.
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return None if any(map(shutil.which, names)) else "a C compiler"
