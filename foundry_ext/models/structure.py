"""Finds the parts of a transformer without knowing its family."""

import fnmatch
from collections.abc import Mapping

from torch import nn
from transformers.pytorch_utils import Conv1D

from foundry_ext.models.stacks import find_expert_stacks

VISION_PARTS = ("vision_tower", "multi_modal_projector")  # modules that no text passes through


def find_block_lists(model: nn.Module) -> list[nn.ModuleList]:
    """The outermost module lists, in order: a decoder's layers, or an encoder's and then a decoder's."""
    if isinstance(model, nn.ModuleList):
        return [model]
    children = (child for name, child in model.named_children() if name not in VISION_PARTS)
    return [block_list for child in children for block_list in find_block_lists(child)]


def matrices_in_blocks(model: nn.Module) -> list[nn.Parameter]:
    """The weights of linear layers, routers and experts. A table such as T5's position bias is none."""
    matrices: list[nn.Parameter] = []
    for blocks in find_block_lists(model):
        for layer in blocks.modules():
            if isinstance(layer, nn.Linear | Conv1D):
                matrices.append(layer.get_parameter("weight"))
            elif "experts" in dict(layer.named_children()):
                matrices += _router_weights(layer)
        matrices += [stack for stack in find_expert_stacks(blocks) if stack.ndim == 3]
    return list(dict.fromkeys(matrices))


def _router_weights(mixture: nn.Module) -> list[nn.Parameter]:
    """Most routers are linear layers, but of a class of their own."""
    return [
        parameter
        for child in mixture.children()
        for name, parameter in child.named_parameters(recurse=False)
        if name == "weight" and parameter.ndim == 2 and not isinstance(child, nn.Embedding)
    ]


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Every name of each parameter, the first being the one that `named_parameters` gives."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def split_style(layer_name: str, tensor_plan: Mapping[str, str]) -> str | None:
    """`colwise` or `rowwise` for a block's layer that the plan names. The first match wins."""
    return next((style for glob, style in tensor_plan.items() if fnmatch.fnmatchcase(layer_name, glob)), None)
