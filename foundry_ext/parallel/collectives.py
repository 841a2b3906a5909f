"""Collectives on activations, each with the one that carries its gradient back. All can be compiled.

Those that cut or join do so along dimension 1, a row's tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ProcessGroup

Collective = Callable[[Tensor, ProcessGroup], Tensor]


def to_compute_type(tensor: Tensor) -> Tensor:
    """Cast as autocast will, but before the tensor is sent. Its gradient then travels in 16 bits too."""
    device_type = tensor.device.type
    if tensor.dtype != torch.float32 or not torch.is_autocast_enabled(device_type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device_type))


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return functional.wait_tensor(functional.all_reduce(tensor.contiguous(), "sum", group))


def own_columns(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """A copy, since a view would keep the other ranks' columns alive."""
    return tensor.chunk(group.size(), 1)[group.rank()].clone(memory_format=torch.contiguous_format)


def _all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    parts = functional.wait_tensor(functional.all_gather_tensor(tensor.contiguous(), 0, group))
    return parts.unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)


def _reduce_scatter(tensor: Tensor, group: ProcessGroup) -> Tensor:
    parts = tensor.unflatten(1, (group.size(), -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return functional.wait_tensor(functional.reduce_scatter_tensor(parts, "sum", 0, group))


def _all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return functional.wait_tensor(functional.all_to_all_single(tensor.contiguous(), None, None, group))


def _keep(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return tensor.view_as(tensor)


def _differentiable(on_values: Collective, on_gradient: Collective) -> Collective:
    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
            ctx.group = group
            return on_values(tensor, group)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
            return on_gradient(gradient, ctx.group), None

    return lambda tensor, group: Differentiable.apply(tensor, group)


# Enters a tensor-parallel region: all ranks hold the input, and each gives part of its gradient.
copy_to_ranks = _differentiable(_keep, all_reduce)
# Leaves a tensor-parallel region: sums the ranks' partial results, so that all hold the whole.
reduce_from_ranks = _differentiable(all_reduce, _keep)
# Gives every rank whole rows. Each rank then does part of the work, so their gradients are summed.
gather = _differentiable(_all_gather, _reduce_scatter)
# Sums the ranks' partial results, and leaves each with its own tokens of the sum.
reduce_scatter = _differentiable(_reduce_scatter, _all_gather)
# Keeps this rank's tokens of rows that all ranks hold. All get the whole gradient.
split = _differentiable(own_columns, _all_gather)
# Gives every rank whole rows. Each rank then does the same work, so any one has the whole gradient.
join = _differentiable(_all_gather, own_columns)
# Sends `tensor[r]` to rank r. In the result, `[r]` is what came from rank r.
all_to_all = _differentiable(_all_to_all, _all_to_all)
