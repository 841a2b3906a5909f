"""Build an optimizer and a scheduler from their YAML sections: our classes first, then Foundry's."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from composer.optim import ComposerScheduler
from llmfoundry import registry
from llmfoundry.utils import builders
from torch.distributed.tensor import DTensor

from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.optim.adafactor import Adafactor
from foundry_ext.optim.adamw import DecoupledAdamW, ScaledAdamW
from foundry_ext.optim.lion import DecoupledLionW
from foundry_ext.optim.schedule import InverseSquareRootScheduler

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adafactor": Adafactor,
    "adamw_scaled": ScaledAdamW,
    "decoupled_adamw": DecoupledAdamW,
    "decoupled_lionw": DecoupledLionW,
}
SCHEDULERS: dict[str, Callable[..., ComposerScheduler]] = {"inv_sqrt": InverseSquareRootScheduler}
# These decide on the host from each parameter's norm, which they add up over all ranks as if FSDP1 held it.
_UNSHARDED_ONLY = ("adalr_lion", "clip_lion")


def build_optimizer(model: torch.nn.Module, optimizer_config: Mapping[str, Any]) -> torch.optim.Optimizer:
    """Call this once the model is on its device and sharded. `disable_grad` freezes parameters."""
    options = copy.deepcopy(dict(optimizer_config))
    name = options.pop("name", None)
    options["disable_grad"] = options.get("disable_grad") or []  # Foundry fails on null.
    constructor = _look_up("optimizer", name, {**registry.optimizers.get_all(), **OPTIMIZERS})
    _check_placement(name, model)
    _check_patterns(model, options)
    # Foundry's public builder takes only registered names, and registering ours would change stock runs.
    groups = builders._extract_param_groups(model, options)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        warnings.warn("Every parameter here is frozen; check optimizer.disable_grad.", stacklevel=2)
    optimizer = _construct("optimizer", name, constructor, options, groups)
    if name in OPTIMIZERS:  # torch keeps any key in a group, and never looks at those it doesn't know.
        per_group = [key for key in inspect.signature(constructor).parameters if key in optimizer.defaults]
        for group in optimizer_config.get("param_groups") or []:
            _check_keys("optimizer.param_groups", name, group, ["param_str_match", *per_group])
    return optimizer


def build_scheduler(scheduler_config: Mapping[str, Any]) -> ComposerScheduler:
    options = copy.deepcopy(dict(scheduler_config))
    name = options.pop("name", None)
    constructor = _look_up("scheduler", name, {**registry.schedulers.get_all(), **SCHEDULERS})
    return _construct("scheduler", name, constructor, options)


def _look_up(section: str, name: Any, known: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    if not isinstance(name, str) or name not in known:
        raise ConfigError(
            f"{section}.name: there is no {section} called {name!r}.{nearest_hint(name, known)} "
            f"Choose from {', '.join(sorted(known))}."
        )
    return known[name]


def _construct(
    section: str, name: str, constructor: Callable[..., Any], options: dict[str, Any], *leading: Any
) -> Any:
    accepted = list(inspect.signature(constructor).parameters.values())[len(leading) :]
    if not any(option.kind is option.VAR_KEYWORD for option in accepted):
        _check_keys(section, name, options, [option.name for option in accepted])
    try:
        return constructor(*leading, **options)
    except Exception as error:
        # Foundry's Lions refuse a bad option with a bare Exception.
        if type(error) is not Exception and not isinstance(error, TypeError | ValueError | IndexError):
            raise
        raise ConfigError(f"{section} ({name}): {error}") from error


def _check_keys(section: str, name: str, keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(
                f"{section}.{key} isn't an option of {name}.{nearest_hint(key, known)} "
                f"It takes: {', '.join(known) or 'no options'}."
            )


def _check_placement(name: str, model: torch.nn.Module) -> None:
    on_xla = any(parameter.device.type == "xla" for parameter in model.parameters())
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    ours = ", ".join(OPTIMIZERS)
    if name in _UNSHARDED_ONLY and (on_xla or sharded):
        place = "on XLA" if on_xla else "on a sharded model"
        raise ConfigError(
            f"optimizer.name: {name} reads each parameter's norm on the host and doesn't work {place}. "
            f"Use one of {ours}."
        )
    if on_xla and name not in (*OPTIMIZERS, "no_op"):
        warnings.warn(
            f"The optimizer {name} may read from the device or recompile at every step on XLA. "
            f"These don't: {ours}.",
            stacklevel=3,
        )


def _check_patterns(model: torch.nn.Module, options: Mapping[str, Any]) -> None:
    frozen = options["disable_grad"]
    patterns = [("disable_grad", pattern) for pattern in ([frozen] if isinstance(frozen, str) else frozen)]
    for group in options.get("param_groups") or []:
        if not isinstance(group, Mapping) or "param_str_match" not in group:
            raise ConfigError(
                "Each of optimizer.param_groups needs a param_str_match, as in "
                f"{{param_str_match: norm, weight_decay: 0}}, but one is {group!r}."
            )
        patterns.append(("param_groups", group["param_str_match"]))
    names = [name for name, _ in model.named_parameters()]
    for key, pattern in patterns:
        try:
            expression = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ConfigError(f"optimizer.{key}: {pattern!r} isn't a regular expression: {error}.") from error
        # Not an error, as the parameters may belong to another pipeline stage.
        if names and not any(map(expression.search, names)):
            warnings.warn(
                f"optimizer.{key}: {pattern!r} matches no parameter of this process. "
                f"Their names are like {names[-1]!r}.",
                stacklevel=3,
            )
