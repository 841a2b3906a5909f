"""Build an optimizer or a scheduler from its section of the config."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from composer.optim import ComposerScheduler
from torch import nn
from torch.distributed.tensor import DTensor

from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.sections import OptimizerSection, plain_copy
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models.structure import linear_weights_in_blocks, parameter_names
from foundry_ext.optim.adafactor import Adafactor
from foundry_ext.optim.adamw import DecoupledAdamW, ScaledAdamW
from foundry_ext.optim.base import HostCountedOptimizer
from foundry_ext.optim.muon import Muon
from foundry_ext.optim.schedule import InverseSquareRootScheduler, WarmupStableDecayScheduler
from foundry_ext.optim.whole_matrices import MatricesOverRanks, WholeMatrices

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adafactor": Adafactor,
    "adamw_scaled": ScaledAdamW,
    "decoupled_adamw": DecoupledAdamW,
    "muon": Muon,
}
SCHEDULERS: dict[str, Callable[..., ComposerScheduler]] = {
    "inv_sqrt": InverseSquareRootScheduler,
    "wsd": WarmupStableDecayScheduler,
}
# These decide on the host from each parameter's norm, which they add up over all ranks as if FSDP1 held it.
_UNSHARDED_ONLY = ("adalr_lion", "clip_lion")


def build_optimizer(
    constructor: Callable[..., torch.optim.Optimizer], model: nn.Module, section: OptimizerSection
) -> torch.optim.Optimizer:
    """Call this once the model is on its device and sharded. `disable_grad` freezes parameters."""
    is_ours = isinstance(constructor, type) and issubclass(constructor, HostCountedOptimizer)
    _check_placement(section.name, is_ours, model)
    _check_patterns(model, section)
    for name, parameter in model.named_parameters(remove_duplicate=False):  # a tied weight has several
        if any(re.search(pattern, name) for pattern in section.disable_grad):
            parameter.requires_grad = False
    if not any(parameter.requires_grad for parameter in model.parameters()):
        warnings.warn("Every parameter here is frozen; check optimizer.disable_grad.", stacklevel=2)
    optimizer = construct("optimizer", section.name, constructor, section.kwargs, _groups(model, section))
    if is_ours:  # torch keeps any key in a group, and never looks at those it doesn't know.
        per_group = [key for key in inspect.signature(constructor).parameters if key in optimizer.defaults]
        for group in section.param_groups or []:
            _check_keys("optimizer.param_groups", section.name, group, ["param_str_match", *per_group])
    if isinstance(optimizer, Muon):
        optimizer.assign_matrices(_hidden_matrices(model), _whole_matrices(model))
    return optimizer


def _hidden_matrices(model: Any) -> list[nn.Parameter]:
    matrices = (
        model.hidden_matrices() if hasattr(model, "hidden_matrices") else linear_weights_in_blocks(model)
    )
    if any(matrix.ndim != 2 for matrix in matrices):
        raise ConfigError(
            f"{type(model).__name__}.hidden_matrices must give only two-dimensional parameters."
        )
    if not any(matrix.requires_grad for matrix in matrices):
        warnings.warn(
            "muon finds no trainable matrix in the model's blocks here, so every parameter takes AdamW.",
            stacklevel=3,
        )
    return matrices


def _whole_matrices(model: Any) -> WholeMatrices:
    """`parallelize` leaves the runtime's choice on the model. One that was laid out by hand has none."""
    if hasattr(model, "whole_matrices"):
        return model.whole_matrices
    sharded = next((parameter for parameter in model.parameters() if isinstance(parameter, DTensor)), None)
    if sharded is None:
        return WholeMatrices()
    return MatricesOverRanks(torch.device(sharded.device_mesh.device_type))


def _groups(model: nn.Module, section: OptimizerSection) -> Iterable[Any]:
    """As in Foundry, a parameter joins the first group that matches, and the rest form group 0."""
    if section.param_groups is None:
        return model.parameters()
    groups: list[dict[str, Any]] = [{}, *plain_copy(section.param_groups)]
    groups = [{**group, "params": []} for group in groups]
    patterns: list[tuple[str, dict[str, Any]]] = [
        (group.pop("param_str_match"), group) for group in groups[1:]
    ]
    for parameter, names in parameter_names(model).items():
        matching = (group for pattern, group in patterns if any(re.search(pattern, name) for name in names))
        next(matching, groups[0])["params"].append(parameter)
    return groups


def construct(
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


def _check_placement(name: str, is_ours: bool, model: nn.Module) -> None:
    kinds = (DEVICE_TYPES.get(parameter.device.type) for parameter in model.parameters())
    on_xla = any(kind and kind.is_spmd for kind in kinds)
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    ours = ", ".join([*OPTIMIZERS, "decoupled_lionw"])
    if name in _UNSHARDED_ONLY and (on_xla or sharded):
        place = "on XLA" if on_xla else "on a sharded model"
        raise ConfigError(
            f"optimizer.name: {name} reads each parameter's norm on the host and doesn't work {place}. "
            f"Use one of {ours}."
        )
    if on_xla and not is_ours and name != "no_op":
        warnings.warn(
            f"The optimizer {name} may read from the device or recompile at every step on XLA. "
            f"These don't: {ours}.",
            stacklevel=3,
        )


def _check_patterns(model: nn.Module, section: OptimizerSection) -> None:
    patterns = [("disable_grad", pattern) for pattern in section.disable_grad]
    for group in section.param_groups or []:
        if not isinstance(group, Mapping) or "param_str_match" not in group:
            raise ConfigError(
                "Each of optimizer.param_groups needs a param_str_match, as in "
                f"{{param_str_match: norm, weight_decay: 0}}, but one is {group!r}."
            )
        patterns.append(("param_groups", group["param_str_match"]))
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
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
