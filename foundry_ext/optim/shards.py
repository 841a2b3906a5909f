"""Arithmetic on this rank's part of a parameter, which may be a DTensor on any mesh.

DTensor's own operators refuse lists that mix meshes, and get the mean of uneven shards wrong.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def volume(self) -> int:
        return torch.Size(self.sizes).numel()


def local_box(tensor: Tensor) -> Box:
    """Where `local(tensor)` lies in `tensor`."""
    if not isinstance(tensor, DTensor):
        return Box.whole(tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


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


class PartialSum(NamedTuple):
    """This rank's part of a sum over some of `parameter`'s dimensions, or over all of them."""

    value: Tensor
    parameter: Tensor
    dims: tuple[int, ...] | None = None


def sum_over_shards(sums: Iterable[PartialSum]) -> None:
    """Complete the sums in place, with one all-reduce for each mesh axis that splits any of them."""
    by_group: dict[tuple[dist.ProcessGroup, str], list[Tensor]] = {}
    for value, parameter, dims in sums:
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            for axis, split in enumerate(map(sharded_dim, parameter.placements)):
                if split is not None and (dims is None or split in (dim % parameter.ndim for dim in dims)):
                    by_group.setdefault((mesh.get_group(axis), mesh.device_type), []).append(value)
    for (group, device_type), values in by_group.items():
        # With CPU offload the numbers are on the host, but the mesh only carries GPU tensors.
        message = torch.cat([value.reshape(-1) for value in values]).to(device_type)
        dist.all_reduce(message, group=group)
        totals = message.to(values[0].device).split([value.numel() for value in values])
        torch._foreach_copy_(
            values, [total.view_as(like) for total, like in zip(totals, values, strict=True)]
        )


def has_foreach_kernels(tensor: Tensor) -> bool:
    """Whether one launch serves a list of such tensors."""
    return tensor.is_cuda


def foreach_norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors}, torch.float32)
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def sum_of_squares(part: Tensor) -> Tensor:
    part = part.to(torch.promote_types(part.dtype, torch.float32))
    # By rows, since a CPU's norm of millions of numbers adds them in order and loses three digits.
    return torch.linalg.vector_norm(part, dim=-1).square().sum()


def root_mean_squares(parts: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
    """Of each whole tensor of which a part is this rank's share, laid out like its parameter."""
    if has_foreach_kernels(parts[0]):
        squares = list(torch._foreach_pow(list(foreach_norms(parts)), 2))
    else:
        squares = [sum_of_squares(part) for part in parts]
    sum_over_shards(map(PartialSum, squares, parameters))
    return list(torch._foreach_sqrt(torch._foreach_div(squares, [each.numel() for each in parameters])))


def root_mean_square_of_each(parts: Tensor) -> Tensor:
    """Of each matrix or vector in what `ExpertStack.split` gives, in a shape that broadcasts against it."""
    squares = parts.to(torch.promote_types(parts.dtype, torch.float32)).square()
    return squares.mean(tuple(range(2, parts.ndim)), keepdim=True).sqrt()


def zeros_for_each_expert(parameter: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros of [experts, *shape], sharded by expert as `parameter` is."""
    part = local(parameter)
    zeros = torch.zeros(len(part), *shape, dtype=dtype, device=part.device)
    if not isinstance(parameter, DTensor):
        return zeros
    return _distributed(zeros, parameter, parameter.placements, (len(parameter), *shape))


def zeros_without_dim(parameter: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Zeros shaped and sharded like `parameter` summed over `dim`."""
    dim %= parameter.ndim
    part = local(parameter)
    zeros = torch.zeros(part.shape[:dim] + part.shape[dim + 1 :], dtype=dtype, device=part.device)
    if not isinstance(parameter, DTensor):
        return zeros
    placements = [_without_dim(placement, dim) for placement in parameter.placements]
    return _distributed(zeros, parameter, placements, parameter.shape[:dim] + parameter.shape[dim + 1 :])


def _distributed(
    part: Tensor, like: DTensor, placements: Sequence[Placement], shape: Sequence[int]
) -> Tensor:
    whole = torch.empty(shape, device="meta")
    sharded = DTensor.from_local(part, like.device_mesh, placements, shape=whole.shape, stride=whole.stride())
    return sharded.to(part.device)  # from_local moves an offloaded tensor to the mesh's device.


def _without_dim(placement: Any, dim: int) -> Placement:
    split = sharded_dim(placement)
    if split is None or split < dim:
        return placement
    stride = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return Replicate() if split == dim else type(placement)(split - 1, **stride)
