"""The attributes by which stock Composer's FSDP1 wraps, checkpoints and initialises a model."""

from collections.abc import Mapping
from functools import partial

import torch
from composer.utils import dist
from torch import nn
from transformers import PreTrainedModel

from foundry_ext.models.structure import find_block_lists
from foundry_ext.models.weights import Initialiser, Weights


def describe_to_fsdp1(model: PreTrainedModel, weights: Weights) -> None:
    block_types = tuple({type(block) for blocks in find_block_lists(model) for block in blocks})
    # FSDP1 replaces the parameters before it asks for values, so initialisers are found by their module.
    initialisers = {
        module: {
            name: weights.pending[parameter]
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in weights.pending
        }
        for module in model.modules()
    }
    receives_weights = weights.from_first_rank and dist.get_global_rank() != 0
    model.fsdp_wrap_fn = model.activation_checkpointing_fn = partial(_is_block, block_types)
    model.param_init_fn = partial(_initialise, {} if receives_weights else initialisers)


def _is_block(block_types: tuple[type, ...], module: nn.Module) -> bool:
    return isinstance(module, block_types)


@torch.no_grad()
def _initialise(initialisers: Mapping[nn.Module, Mapping[str, Initialiser]], module: nn.Module) -> None:
    for name, initialiser in initialisers.get(module, {}).items():
        getattr(module, name).copy_(initialiser())
