"""Arithmetic on this rank's part of a parameter, which may be a DTensor on any mesh.

DTensor's own operators refuse lists that mix meshes, and get the mean of uneven shards wrong.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate


def local(tensor: Tensor) -> Tensor:
    """This rank's part; changing it in place changes `tensor`."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_gradient(parameter: Any) -> Tensor:
    """The gradient of `local(parameter)`. It first lays `parameter.grad` out like the parameter.

    Tensor parallelism can leave a gradient as partial sums, or replicated where a split is uneven.
    """
    if isinstance(parameter.grad, DTensor) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return local(parameter.grad)


def sharded_dim(placement: Placement) -> int | None:
    """The dimension that a placement splits, if any.

    FSDP2 over tensor parallelism gives a `_StridedShard`, which in newer torch is no `Shard` and answers
    `is_shard()` with False.
    """
    return getattr(placement, "dim", None)


def sum_over_shards(partial: Tensor, parameter: Tensor, dim: int | None = None) -> Tensor:
    """Complete, in place, a sum over `parameter`'s dimension `dim` (or all) of which this rank has a part."""
    if isinstance(parameter, DTensor):
        for axis, split in enumerate(map(sharded_dim, parameter.placements)):
            if split is not None and (dim is None or split == dim % parameter.ndim):
                # With CPU offload the numbers are on the host, but the mesh only carries GPU tensors.
                staged = partial.to(parameter.device_mesh.device_type)
                dist.all_reduce(staged, group=parameter.device_mesh.get_group(axis))
                partial.copy_(staged)
    return partial


def root_mean_square(part: Tensor, parameter: Tensor) -> Tensor:
    """Of the whole tensor of which `part` is this rank's share, laid out like `parameter`."""
    part = part.to(torch.promote_types(part.dtype, torch.float32))
    # By rows, since a CPU's norm of millions of numbers adds them in order and loses three digits.
    squares = torch.linalg.vector_norm(part, dim=-1).square().sum()
    return (sum_over_shards(squares, parameter) / parameter.numel()).sqrt()


def zeros_without_dim(parameter: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Zeros shaped and sharded like `parameter` summed over `dim`."""
    dim %= parameter.ndim
    part = local(parameter)
    zeros = torch.zeros(part.shape[:dim] + part.shape[dim + 1 :], dtype=dtype, device=part.device)
    if not isinstance(parameter, DTensor):
        return zeros
    placements = [_without_dim(placement, dim) for placement in parameter.placements]
    whole = torch.empty(parameter.shape[:dim] + parameter.shape[dim + 1 :], device="meta")
    mesh = parameter.device_mesh
    sharded = DTensor.from_local(zeros, mesh, placements, shape=whole.shape, stride=whole.stride())
    return sharded.to(part.device)  # from_local moves an offloaded tensor to the mesh's device.


def _without_dim(placement: Any, dim: int) -> Placement:
    split = sharded_dim(placement)
    if split is None or split < dim:
        return placement
    stride = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return Replicate() if split == dim else type(placement)(split - 1, **stride)
