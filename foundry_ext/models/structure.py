"""Finds the parts of a transformer without knowing its family."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def find_block_lists(model: nn.Module) -> list[nn.ModuleList]:
    """The outermost module lists, in order: a decoder's layers, or an encoder's and then a decoder's.

    A wrapper's are those of the model that it trains, whatever a subclass keeps beside it.
    """
    if isinstance(model, nn.ModuleList):
        return [model]
    children = getattr(model, "hf_model", model).children()
    return [block_list for child in children for block_list in find_block_lists(child)]


def blocks_of_other_models(wrapper: nn.Module) -> list[nn.Module]:
    """The blocks of the transformers models, such as a teacher, that a subclass keeps beside its own."""
    if not hasattr(wrapper, "hf_model"):
        return []
    own = set(wrapper.get_submodule("model").modules())
    others = [each for each in wrapper.modules() if isinstance(each, PreTrainedModel) and each not in own]
    blocks = (block for other in others for blocks in find_block_lists(other) for block in blocks)
    return [block for block in dict.fromkeys(blocks) if block not in own]


def linear_weights_in_blocks(model: nn.Module) -> list[nn.Parameter]:
    """By the layer's kind, since a table such as T5's position bias is two-dimensional too."""
    layers = [layer for blocks in find_block_lists(model) for layer in blocks.modules()]
    linear: list[Any] = [layer for layer in layers if isinstance(layer, nn.Linear | Conv1D)]
    return [layer.weight for layer in linear]


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Every name of each parameter, the first being the one that `named_parameters` gives."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def split_style(layer_name: str, tensor_plan: Mapping[str, str]) -> str | None:
    """`colwise` or `rowwise` for a block's layer that the plan names. The first match wins."""
    return next((style for glob, style in tensor_plan.items() if fnmatch.fnmatchcase(layer_name, glob)), None)
