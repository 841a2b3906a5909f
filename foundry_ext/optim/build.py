"""Build an optimizer or a scheduler from its section of the config."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from composer.optim import ComposerScheduler
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.sections import OptimizerSection, plain_copy
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models.description import ModelDescription, describe
from foundry_ext.models.stacks import ExpertStack, find_expert_stacks, unknown_expert_weights
from foundry_ext.models.structure import parameter_names
from foundry_ext.optim.adafactor import Adafactor
from foundry_ext.optim.adamw import DecoupledAdamW, ScaledAdamW
from foundry_ext.optim.base import Group, HostCountedOptimizer
from foundry_ext.optim.muon import Muon
from foundry_ext.optim.schedule import InverseSquareRootScheduler, WarmupStableDecayScheduler
from foundry_ext.optim.shards import sharded_dim
from foundry_ext.optim.whole_matrices import MatricesOverRanks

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
    description = describe(model)
    named = dict(model.named_parameters(remove_duplicate=False))  # a tied weight has several names
    # A pipeline stage has only some of the parameters, and must judge the patterns as the others do.
    is_trainable = {
        **description.parameters_as_built,
        **{name: each.requires_grad for name, each in named.items()},
    }
    _check_patterns(list(is_trainable), section)
    for name in is_trainable:
        if any(re.search(pattern, name) for pattern in section.disable_grad):
            is_trainable[name] = False
            if name in named:
                named[name].requires_grad = False
    if not any(named[name].requires_grad if name in named else is_trainable[name] for name in is_trainable):
        raise ConfigError("Every parameter is frozen, so nothing would train. Check optimizer.disable_grad.")
    optimizer = construct("optimizer", section.name, constructor, section.kwargs, _groups(model, section))
    if is_ours:  # torch keeps any key in a group, and never looks at those it doesn't know.
        per_group = [key for key in inspect.signature(constructor).parameters if key in optimizer.defaults]
        for key in (key for group in section.param_groups or [] for key in group):
            if key != "param_str_match" and key not in per_group:
                raise ConfigError(
                    f"optimizer.param_groups.{key} isn't an option of {section.name}."
                    f"{nearest_hint(key, per_group)} It takes: {', '.join(per_group)}."
                )
    if isinstance(optimizer, Adafactor | ScaledAdamW):
        optimizer.stacks = _expert_stacks(model, section.name)
    if isinstance(optimizer, Muon):
        optimizer.assign_matrices(_hidden_matrices(description, optimizer.stacks))
        if meshes := [each.device_mesh for each in model.parameters() if isinstance(each, DTensor)]:
            optimizer.whole_matrices = MatricesOverRanks(torch.device(meshes[0].device_type))
    return optimizer


def _expert_stacks(model: nn.Module, optimizer_name: str) -> dict[Tensor, ExpertStack]:
    stacks = find_expert_stacks(model)
    unusable = unknown_expert_weights(model)
    for name, parameter in model.named_parameters():
        placements = parameter.placements if isinstance(parameter, DTensor) else ()
        if parameter in stacks and any(map(sharded_dim, placements)):
            unusable.append(name)  # it is cut along another dimension than the experts'
    if unusable:
        raise ConfigError(
            f"{optimizer_name} treats each expert's matrices apart, and can't tell them apart in "
            f"{unusable[0]}. Use optimizer.name: decoupled_adamw."
        )
    return dict(stacks.items())


def _hidden_matrices(
    description: ModelDescription, stacks: Mapping[Tensor, ExpertStack]
) -> list[nn.Parameter]:
    matrices = description.hidden_matrices()
    if any(matrix.ndim != (3 if matrix in stacks else 2) for matrix in matrices):
        raise ConfigError("hidden_matrices must give only two-dimensional parameters, and stacks of experts.")
    if not any(matrix.requires_grad for matrix in matrices):
        warnings.warn(
            "muon finds no trainable matrix in the model's blocks here, so every parameter takes AdamW.",
            stacklevel=3,
        )
    return matrices


def _groups(model: nn.Module, section: OptimizerSection) -> Iterable[Any]:
    """As in Foundry, a parameter joins the first group that matches, and the rest form group 0."""
    if section.param_groups is None:
        return model.parameters()
    written: list[Group] = [{}, *plain_copy(section.param_groups)]
    groups: list[Group] = [{**group, "params": []} for group in written]
    patterns = [(group.pop("param_str_match"), group) for group in groups[1:]]
    for parameter, names in parameter_names(model).items():
        matching = (group for pattern, group in patterns if any(re.search(pattern, name) for name in names))
        next(matching, groups[0])["params"].append(parameter)
    return groups


def construct(
    section: str, name: str, constructor: Callable[..., Any], options: dict[str, Any], *leading: Any
) -> Any:
    try:
        return constructor(*leading, **options)
    except Exception as error:
        # Foundry's Lions refuse a bad option with a bare Exception.
        if type(error) is not Exception and not isinstance(error, TypeError | ValueError | IndexError):
            raise
        raise ConfigError(f"{section} ({name}): {error}") from error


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


def _check_patterns(names: list[str], section: OptimizerSection) -> None:
    patterns = [("disable_grad", pattern) for pattern in section.disable_grad]
    for group in section.param_groups or []:
        if not isinstance(group, Mapping) or "param_str_match" not in group:
            raise ConfigError(
                "Each of optimizer.param_groups needs a param_str_match, as in "
                f"{{param_str_match: norm, weight_decay: 0}}, but one is {group!r}."
            )
        patterns.append(("param_groups", group["param_str_match"]))
    for key, pattern in patterns:
        try:
            expression = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ConfigError(f"optimizer.{key}: {pattern!r} isn't a regular expression: {error}.") from error
        if names and not any(map(expression.search, names)):
            raise ConfigError(
                f"optimizer.{key}: {pattern!r} matches no parameter. Their names are like {names[-1]!r}."
            )
