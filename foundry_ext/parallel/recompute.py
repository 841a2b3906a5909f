"""Activation checkpointing that leaves a block's class and state-dict keys as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

Forward = Callable[..., object]  # a block's forward method, or what wraps one

# Matrix products, attention and collectives. `bmm` is left out: its results are attention scores.
_COSTLY = {
    *(f"aten::{name}" for name in ("mm", "addmm", "_scaled_mm")),
    *(f"aten::_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    *(f"foundry_ext::{kind}_attention" for kind in ("cpu", "flash")),
    *(f"_c10d_functional::{name}" for name in ("reduce_scatter_tensor", "all_reduce")),
}


def _torch_checkpoint(forward: Forward, *args: Any, **kwargs: Any) -> object:
    return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)


def selective_checkpoint(forward: Forward, *args: Any, **kwargs: Any) -> object:
    """Keeps what is costly to compute, and recomputes the norms, activations and casts in between."""
    contexts = functools.partial(create_selective_checkpoint_contexts, _policy)
    return _torch_checkpoint(forward, *args, context_fn=contexts, **kwargs)


def _policy(
    context: object, operator: torch._ops.OpOverload, *args: object, **kwargs: object
) -> CheckpointPolicy:
    if operator.name() not in _COSTLY:
        return CheckpointPolicy.PREFER_RECOMPUTE
    # Attention with dropout is run again, or the dropout after it would get other random numbers this time.
    names = (argument.name for argument in operator._schema.arguments)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return CheckpointPolicy.PREFER_RECOMPUTE if arguments.get("dropout_p") else CheckpointPolicy.MUST_SAVE


def recompute_in_backward(block: nn.Module, checkpoint: Forward = _torch_checkpoint) -> None:
    """Drop the block's activations after its forward pass, and compute them again when they are needed."""
    # Unlike a closure, a partial follows the block into a deep copy.
    block.forward = functools.partial(_recomputing, checkpoint, block.forward)


def _recomputing(checkpoint: Forward, forward: Forward, /, *args: object, **kwargs: object) -> object:
    return checkpoint(forward, *args, **kwargs) if torch.is_grad_enabled() else forward(*args, **kwargs)
