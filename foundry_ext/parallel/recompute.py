"""Activation checkpointing that leaves a block's class and state-dict keys as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn


def _torch_checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)


def recompute_in_backward(block: nn.Module, checkpoint: Callable[..., Any] = _torch_checkpoint) -> None:
    """Drop the block's activations after its forward pass, and compute them again when they are needed."""
    # Unlike a closure, a partial follows the block into a deep copy.
    block.forward = functools.partial(_recomputing, checkpoint, block.forward)


def _recomputing(
    checkpoint: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(forward, *args, **kwargs) if torch.is_grad_enabled() else forward(*args, **kwargs)
