"""Collectives on activations, each with the one that carries its gradient back. All can be compiled.

Those that cut or join do so along dimension 1, a row's tokens.
"""

from typing import Protocol

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ProcessGroup


class _Context(Protocol):
    """What a forward pass here keeps for its backward pass."""

    group: ProcessGroup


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


class CopyToRanks(torch.autograd.Function):
    """Enters a tensor-parallel region: all ranks hold the input, and each gives part of its gradient."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradient, ctx.group), None


class ReduceFromRanks(torch.autograd.Function):
    """Leaves a tensor-parallel region: sums the ranks' partial results, so that all hold the whole."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        return all_reduce(tensor, group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Gather(torch.autograd.Function):
    """Gives every rank whole rows. Each rank then does part of the work, so their gradients are summed."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_gather(tensor, group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return _reduce_scatter(gradient, ctx.group), None


class ReduceScatter(torch.autograd.Function):
    """Sums the ranks' partial results, and leaves each with its own tokens of the sum."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _reduce_scatter(tensor, group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_gather(gradient, ctx.group), None


class Split(torch.autograd.Function):
    """Keeps this rank's tokens of rows that all ranks hold. All get the whole gradient."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return own_columns(tensor, group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_gather(gradient, ctx.group), None


class Join(torch.autograd.Function):
    """Gives every rank whole rows. Each rank then does the same work, so any one has the whole gradient."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_gather(tensor, group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return own_columns(gradient, ctx.group), None


class AllToAll(torch.autograd.Function):
    """Sends `tensor[r]` to rank r. In the result, `[r]` is what came from rank r."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_to_all(tensor, group)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None
