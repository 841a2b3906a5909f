"""Attention on XLA: a Pallas kernel on a TPU where one is exact, else static tensor operations."""

import functools
import importlib
import importlib.util
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla import _XLAC
from torch_xla.debug import metrics
from torch_xla.utils.checkpoint import checkpoint

from foundry_ext.attention.pallas import LANES, Options, round_up, short_fits
from foundry_ext.config.layout import BATCH_AXES
from foundry_ext.ops import FailedTrial
from foundry_ext.ops.attention.chunked import chunked_attention
from foundry_ext.ops.attention.dispatch import prepare
from foundry_ext.ops.attention.pattern import Pattern

Shape = tuple[int, int, int]  # heads, length and width

_HEAD_AXIS = "tensor"
_LONGEST_TRIAL = 4608  # from here on, a kernel differs only in its number of blocks
_MOST_WIDTH = 256  # of a head, for which the kernels' blocks are sized
_BY_HEAD, _BY_ROW, _BIAS = (BATCH_AXES, _HEAD_AXIS, None, None), (BATCH_AXES, None), (_HEAD_AXIS, None)

# Uses the kernels where there is no TPU: traced for its compiler, or interpreted.
kernels_without_tpu: Literal["trace", "interpret"] | None = None
# On one chip, by kernel, since the compiler has no estimate for them.
traced_flops: Counter[str] = Counter()
_reads_for_trials = 0


def xla_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    query, key, value, prepared = prepare(original := query, key, value, pattern)
    kernel = choose_kernel(query, key, value, prepared, xs.get_global_mesh())
    if kernel is None or not (kernels_without_tpu or _works(kernel, query, key, prepared)):
        # torch's checkpoint fails on XLA. torch_xla's also adds a barrier, or XLA would keep the scores.
        return chunked_attention(query, key, value, prepared, recompute=checkpoint)
    return _run_kernel(kernel, original, key, value, prepared)


def _run_kernel(kernel: str, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """The queries may still be in float32, so that they are rounded only after they are scaled."""
    options = Options(
        pattern.scale, pattern.causal, pattern.window, pattern.softcap, kernels_without_tpu == "interpret"
    )
    key_mask, documents = (
        None if mask is None else mask.int().expand(len(query), -1)
        for mask in (pattern.key_mask, pattern.documents)
    )
    if kernel == "short":
        bias = None if pattern.bias is None else pattern.bias.float()
        return _Kernel.apply(
            kernel, options, (_BIAS, _BY_ROW), query.to(key.dtype), key, value, bias, key_mask
        )
    scaled = (query.float() * options.scale).to(key.dtype)
    return _Kernel.apply(kernel, options, (_BY_ROW, _BY_ROW), scaled, key, value, key_mask, documents)


def _works(kernel: str, query: Tensor, key: Tensor, pattern: Pattern) -> bool:
    extras = tuple(name for name in ("bias", "key_mask", "documents") if getattr(pattern, name) is not None)
    # A kernel is compiled for lengths that are rounded up, so those in between share a trial.
    shapes = [
        (each.shape[1], min(round_up(each.shape[2]), _LONGEST_TRIAL), each.shape[3]) for each in (query, key)
    ]
    bare = replace(pattern, bias=None, key_mask=None, documents=None)
    return _has_pallas() and _passes_trial(kernel, shapes[0], shapes[1], query.dtype, bare, extras)


@functools.cache
def _passes_trial(kernel: str, *sample: Any) -> bool:
    global _reads_for_trials
    before = device_reads()
    try:
        with torch.enable_grad(), torch.autocast("xla", enabled=False):
            compare_with_definition(kernel, *sample)
    except Exception as error:  # JAX, the compiler and the runtime each have their own types of error.
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        warnings.warn(
            f"The {kernel} attention kernel failed its trial on this TPU, so plain XLA runs ({reason}).",
            FailedTrial,
            stacklevel=2,
        )
        return False
    finally:
        _reads_for_trials += device_reads() - before
    return True


def device_reads() -> int:
    """How often the host has read from XLA's devices, other than for a kernel's trial."""
    return (metrics.metric_data("TransferFromDeviceTime") or [0])[0] - _reads_for_trials


def compare_with_definition(
    kernel: str, query: Shape, key: Shape, dtype: torch.dtype, pattern: Pattern, extras: tuple[str, ...]
) -> None:
    """Raise unless every device gets the output and gradients that the host gets for one row, in float32."""
    generator, device = torch.Generator().manual_seed(0), torch_xla.device()
    *states, grad = (
        torch.randn(1, *shape, generator=generator).to(dtype) for shape in (query, key, key, query)
    )
    states[0] = states[0] * (query[2] ** -0.5 / pattern.scale)  # for scores of the usual size
    index = torch.arange(key[1])[None]
    samples = {
        "bias": torch.randn(query[0], query[1] + key[1] - 1, generator=generator),
        "key_mask": index % 7 != 3,
        "documents": (index >= 50).int(),
    }

    def results(attend: Callable[..., Tensor], place: Callable[[Tensor], Tensor], on: Any) -> list[Tensor]:
        given: dict[str, Any] = {name: samples[name].to(on) for name in extras}
        leaves = [place(state).requires_grad_() for state in states]
        leaves += [given["bias"].requires_grad_()] if "bias" in given else []
        output = attend(*leaves[:3], replace(pattern, **given))
        return [output, *torch.autograd.grad(output, leaves, place(grad))]

    rows = math.prod(xs.get_global_mesh().shape()[axis] for axis in BATCH_AXES)
    got = results(
        functools.partial(_run_kernel, kernel), lambda row: row.to(device).repeat(rows, 1, 1, 1), device
    )
    exact = results(chunked_attention, lambda row: row.to(torch.float32, copy=True), "cpu")
    if "bias" in extras:
        got[4] = got[4] / rows
    errors = [
        (ours.float() - theirs.detach().to(device)).square().mean() / theirs.square().mean().item()
        for ours, theirs in zip(got, exact, strict=True)
    ]
    error = torch.stack(errors).sum().sqrt().item()
    if not error < 4e-2:
        raise ArithmeticError(f"its results are off by {error:.2g}")


def choose_kernel(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mesh: Any) -> str | None:
    """XLA can't partition a kernel by itself, so each device must get whole rows and heads."""
    batch, heads, queries, width = query.shape
    sizes = {} if mesh is None else mesh.shape()
    if any(axis not in sizes for axis in (*BATCH_AXES, _HEAD_AXIS)):
        return None
    if batch % math.prod(sizes[axis] for axis in BATCH_AXES) or key.shape[1] % sizes[_HEAD_AXIS]:
        return None
    is_supported = query.dtype in (torch.float32, torch.bfloat16) and width == value.shape[3]
    if pattern.dropout or not is_supported or queries < LANES // 2:
        return None
    if pattern.needs_general_kernel or pattern.lookahead is not None or width > _MOST_WIDTH:
        return None
    fills_lanes = width % LANES == 0 or (2 * width == LANES and heads // sizes[_HEAD_AXIS] % 2 == 0)
    is_plain = pattern.window is None and pattern.softcap is None and pattern.documents is None
    has_room = short_fits(queries, key.shape[2], width, query.element_size(), pattern.bias is not None)
    fits_short = fills_lanes and is_plain and heads == key.shape[1] and has_room
    if pattern.bias is not None:
        return "short" if fits_short else None
    return "short" if fits_short and not pattern.causal else "splash"  # which skips hidden blocks


class _Kernel(torch.autograd.Function):
    """Takes the queries, keys and values, then the kernel's two further inputs, which lie as `specs` say."""

    @staticmethod
    def forward(ctx: Any, kernel: str, options: Options, specs: tuple[Any, Any], *inputs: Any) -> Tensor:
        ctx.call = functools.partial(_call_on_each_device, kernel, options)
        ctx.specs = [_BY_HEAD] * 3 + list(specs)
        results = ctx.call("forward", inputs, ctx.specs)
        ctx.save_for_backward(*inputs, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [*ctx.saved_tensors, grad_output]
        specs = ctx.specs + [_BY_HEAD[: tensor.ndim] for tensor in inputs[len(ctx.specs) :]]
        gradients = ctx.call("backward", inputs, specs)
        grad_bias = gradients[3].sum(0) if len(gradients) > 3 else None
        return None, None, None, *gradients[:3], grad_bias, None


def _call_on_each_device(
    kernel: str, options: Options, direction: str, inputs: Sequence[Tensor | None], specs: Sequence[Any]
) -> list[Tensor]:
    """Every result is split by row and head. The bias's gradient has one row from each slice of the batch."""
    mesh = xs.get_global_mesh()
    local = [
        # A product is only annotated, where the caller's own tensor might have its data moved.
        None if tensor is None else _XLAC._spmd_full_to_shard_shape(mark_sharding(tensor * 1, mesh, spec))
        for tensor, spec in zip(inputs, specs, strict=True)
    ]
    shapes = tuple(None if tensor is None else (tuple(tensor.shape), tensor.dtype) for tensor in local)
    computation, flops = _lower(kernel, options, direction, shapes)
    traced_flops[f"{kernel} attention, {direction}"] += flops
    given = [tensor for tensor in local if tensor is not None]
    results = _XLAC._xla_user_computation(f"xla::{kernel}_attention_{direction}", given, computation)
    return [_join_devices(result, mesh) for result in results]


def mark_sharding(tensor: Tensor, mesh: Any, spec: tuple[Any, ...]) -> Tensor:
    """As torch_xla's, less the wrapper that it makes for each tensor: a tenth of the time to trace a pass."""
    _XLAC._xla_mark_sharding(tensor, mesh.get_op_sharding(spec))
    return tensor


def _join_devices(part: Tensor, mesh: Any) -> Tensor:
    """The whole tensor, of which each device has made its own rows and heads."""
    sizes = mesh.shape()
    rows, heads = math.prod(sizes[axis] for axis in BATCH_AXES), sizes[_HEAD_AXIS]
    shape = (len(part) * rows, part.shape[1] * heads, *part.shape[2:])
    _XLAC._mark_manual_sharding(part, _XLAC.OpSharding([], [], [], xs.ShardingType.MANUAL))
    return _XLAC._spmd_shard_to_full_shape(
        part, mesh.get_op_sharding(_BY_HEAD[: part.ndim]), shape, part.dtype
    )


@functools.cache
def _lower(kernel: str, options: Options, direction: str, shapes: tuple[Any, ...]) -> tuple[Any, int]:
    """torch_xla's `call_jax` needs torchax, and can lower only for the devices that JAX itself has."""
    numpy_state = np.random.get_state()
    import jax
    from jax._src import cloud_tpu_init

    np.random.set_state(numpy_state)  # Importing JAX draws a number, and a step that does is not replayed.
    # On a TPU VM, Pallas would ask JAX's CPU backend for libtpu's date, and take it to be too old.
    cloud_tpu_init.running_in_cloud_tpu_vm = False
    jax.config.update("jax_platforms", "cpu")  # the chips are torch_xla's
    module = importlib.import_module(f"foundry_ext.attention.pallas.{kernel}")
    samples = [
        None if each is None else jax.ShapeDtypeStruct(each[0], str(each[1]).removeprefix("torch."))
        for each in shapes
    ]

    def function(*arrays: Any) -> list[Any]:
        results = getattr(module, direction)(options, *arrays)
        return [result[None] if result.ndim == 2 else result for result in results]

    with jax.default_matmul_precision("highest" if shapes[0][1] == torch.float32 else "default"):
        traced = jax.jit(function, keep_unused=True).trace(*samples)
        lowered = traced.lower(lowering_platforms=("cpu" if options.interpret else "tpu",))
    proto = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    computation = xb.computation_from_module_proto(f"{kernel}_attention_{direction}", proto)
    return computation, module.flops(options, shapes[0][0], shapes[1][0][2], direction == "backward")


@functools.cache
def _has_pallas() -> bool:
    if xr.device_type() != "TPU":
        return False
    if importlib.util.find_spec("jax") is None:
        warnings.warn(
            "The TPU's attention kernels need jax, so slower operations with the same results run. "
            "Install it with: python -m foundry_ext.install tpu",
            stacklevel=2,
        )
        return False
    return True
