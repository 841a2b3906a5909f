"""Activation checkpointing that leaves a block's class and state-dict keys as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

# Matrix products, attention and collectives. `bmm` is left out: its results are attention scores.
_COSTLY = {
    *(f"aten::{name}" for name in ("mm", "addmm", "_scaled_mm")),
    *(f"aten::_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    *(f"foundry_ext::{kind}_attention" for kind in ("cpu", "flash")),
    *(f"_c10d_functional::{name}" for name in ("reduce_scatter_tensor", "all_reduce")),
}


def _torch_checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)


def selective_checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps what is costly to compute, and recomputes the norms, activations and casts in between."""
    return torch.utils.checkpoint.checkpoint(
        forward, *args, use_reentrant=False, context_fn=_selective_contexts, **kwargs
    )


def _selective_contexts() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts(_policy)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if operator.name() not in _COSTLY:
        return CheckpointPolicy.PREFER_RECOMPUTE
    # A kept operation would draw nothing the second time, and so change the masks of later dropout.
    names = (argument.name for argument in operator._schema.arguments)
    draws = {**dict(zip(names, args, strict=False)), **kwargs}.get("dropout_p")
    return CheckpointPolicy.PREFER_RECOMPUTE if draws else CheckpointPolicy.MUST_SAVE


def recompute_in_backward(block: nn.Module, checkpoint: Callable[..., Any] = _torch_checkpoint) -> None:
    """Drop the block's activations after its forward pass, and compute them again when they are needed."""
    # Unlike a closure, a partial follows the block into a deep copy.
    block.forward = functools.partial(_recomputing, checkpoint, block.forward)


def _recomputing(
    checkpoint: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(forward, *args, **kwargs) if torch.is_grad_enabled() else forward(*args, **kwargs)
