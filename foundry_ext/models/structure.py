"""Finds the parts of a transformer without knowing its family."""

import fnmatch
from collections.abc import Mapping

from torch import nn


def find_block_lists(model: nn.Module) -> list[nn.ModuleList]:
    """The outermost module lists, in order: a decoder's layers, or an encoder's and then a decoder's."""
    if isinstance(model, nn.ModuleList):
        return [model]
    return [block_list for child in model.children() for block_list in find_block_lists(child)]


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Every name of each parameter, the first being the one that `named_parameters` gives."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def split_style(layer_name: str, tensor_plan: Mapping[str, str]) -> str | None:
    """`colwise` or `rowwise` for a block's layer that the plan names. The first match wins."""
    return next((style for glob, style in tensor_plan.items() if fnmatch.fnmatchcase(layer_name, glob)), None)
