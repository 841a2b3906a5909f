"""One view of plain tensors, DTensors and XLA's sharded tensors: the boxes that this process holds."""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import EllipsisType

import torch
from torch.distributed.tensor import DTensor

from foundry_ext.optim.shards import Box, local_box


def local_boxes(tensor: torch.Tensor) -> list[Box]:
    """The distinct, non-empty parts of `tensor` in this process. Reads no data."""
    if isinstance(tensor, DTensor):
        boxes = [local_box(tensor)]
    elif _is_xla_sharded(tensor):
        import torch_xla

        replicas = torch_xla._XLAC._get_local_shard_replica_and_indices([tensor])[0]
        boxes = [_xla_box(indices, tensor.shape) for _, indices in replicas]
    else:
        return [Box.whole(tensor.shape)]
    return [box for box in dict.fromkeys(boxes) if box.volume > 0]


def local_data(tensor: torch.Tensor) -> dict[Box, torch.Tensor]:
    """The values in `local_boxes`. They may alias the live tensor, except on XLA (see `is_host_copy`)."""
    if isinstance(tensor, DTensor):
        return {box: tensor.to_local().detach() for box in local_boxes(tensor)}
    if _is_xla_sharded(tensor):
        # Shards come straight from the devices' buffers; gathering them would compile a graph per shape.
        from torch_xla.distributed.spmd import XLAShardedTensor

        parts = {
            _xla_box(shard.indices, tensor.shape): shard.data
            for shard in XLAShardedTensor(tensor).local_shards
        }
        return {box: _without_padding(data, box) for box, data in parts.items()}
    return {Box.whole(tensor.shape): tensor.detach().cpu() if is_host_copy(tensor) else tensor.detach()}


def is_host_copy(tensor: torch.Tensor) -> bool:
    """Whether `local_data` returns fresh host memory, which later steps can't change."""
    return tensor.device.type == "xla"


def copy_to_host(data: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    """Start a copy into `buffer`, or into new host memory. `wait_for_copies` ends it."""
    if buffer is None:
        pageable = partial(torch.empty, device="cpu")
        buffer = (pinned_empty if data.is_cuda else pageable)(data.shape, dtype=data.dtype)
    return buffer.copy_(data, non_blocking=data.is_cuda)


def wait_for_copies(sources: Iterable[torch.Tensor]) -> None:
    if any(tensor.is_cuda for tensor in sources):
        torch.cuda.synchronize()


@torch.no_grad()
def fill(tensor: torch.Tensor, read: Callable[[Box], torch.Tensor]) -> None:
    """Overwrite this process's parts of `tensor`, keeping its sharding and its ties."""
    if _is_xla_sharded(tensor):
        from torch_xla.distributed.spmd import XLAShardedTensor

        view = XLAShardedTensor(tensor)
        shards = view.local_shards
        values = {box: read(box) for box in local_boxes(tensor)}
        for shard in shards:
            box = _xla_box(shard.indices, tensor.shape)
            if box in values:
                _without_padding(shard.data, box).copy_(values[box])
        view.load_local_shards_(shards)
    else:
        target = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        for box in local_boxes(tensor):
            target.copy_(read(box).to(tensor.dtype))


def finish_pending_work(tensors: Iterable[torch.Tensor]) -> None:
    """XLA's tensors have no shards to read or write until their lazy graph has run."""
    if any(tensor.device.type == "xla" for tensor in tensors):
        import torch_xla
        import torch_xla.core.xla_model as xm

        torch_xla.sync()
        xm.wait_device_ops()  # Asking for shards doesn't wait; it fails while an execution is in flight.


def _is_xla_sharded(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "xla":
        return False
    import torch_xla
    from torch_xla.distributed.spmd import ShardingType

    kind = torch_xla._XLAC._get_xla_sharding_type(tensor)
    return kind is not None and ShardingType(kind) not in (ShardingType.REPLICATED, ShardingType.UNKNOWN)


def _without_padding(data: torch.Tensor, box: Box) -> torch.Tensor:
    """XLA pads all shards to one shape. Its own `unpadded_data` indexes with a list, which torch warns of."""
    return data[tuple(slice(size) for size in box.sizes)]


def _xla_box(indices: Sequence[slice] | EllipsisType, shape: Sequence[int]) -> Box:
    if isinstance(indices, EllipsisType):
        return Box.whole(shape)
    return Box(
        tuple(part.start for part in indices), tuple(max(part.stop - part.start, 0) for part in indices)
    )


class _LockedPages(mmap.mmap):
    """A tensor's storage keeps this alive, and the pages are unlocked before they are unmapped."""

    locked: tuple[int, int] | None = None  # the address, and the process: forked loader workers have no GPU

    def __del__(self) -> None:
        if self.locked is not None and self.locked[1] == os.getpid():
            torch.cuda.cudart().cudaHostUnregister(self.locked[0])


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Page-locked memory of just the size asked for. torch's allocator rounds up to a power of two."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < 2**20:  # not worth a mapping of its own
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    pages = _LockedPages(-1, size)
    buffer = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0))
    pages.locked = (buffer.data_ptr(), os.getpid())
    return buffer
