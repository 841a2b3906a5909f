"""Activation checkpointing on XLA, where torch's own fails."""

import types

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch_xla.utils.checkpoint import checkpoint

from foundry_ext.parallel.recompute import Forward


def xla_checkpoint(block: nn.Module, forward: Forward, *args: object, **kwargs: object) -> object:
    """torch_xla's checkpoint sees only positional tensors, and would drop a keyword's gradient."""
    leaves, structure = _pytree.tree_flatten((args, kwargs))
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    output_structure = structure  # replaced by the forward pass

    def flat_forward(_block: nn.Module, anchor: Tensor, *tensors: Tensor) -> tuple[object, ...]:
        nonlocal output_structure
        given = dict(zip(positions, tensors, strict=True))
        args, kwargs = _pytree.tree_unflatten(
            [given.get(i, leaf) for i, leaf in enumerate(leaves)], structure
        )
        outputs, output_structure = _pytree.tree_flatten(forward(*args, **kwargs))
        return tuple(outputs)

    # With frozen embeddings, as under LoRA, no input needs a gradient and the block would get none.
    anchor = torch.zeros(2, device=leaves[positions[0]].device, requires_grad=True)
    # As a method, it has the weights put behind the barrier too; XLA would otherwise keep them all gathered.
    outputs = checkpoint(
        types.MethodType(flat_forward, block), anchor, *(leaves[position] for position in positions)
    )
    return _pytree.tree_unflatten(list(outputs), output_structure)
