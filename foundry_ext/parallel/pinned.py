"""Page-locked host memory of just the size asked for. torch's allocator rounds up to a power of two."""

import mmap
import os
from collections.abc import Sequence

import torch
from torch import Tensor


class _LockedPages(mmap.mmap):
    """A tensor's storage keeps this alive, and the pages are unlocked before they are unmapped."""

    locked: tuple[int, int] | None = None  # the address, and the process: forked loader workers have no GPU

    def __del__(self) -> None:
        if self.locked is not None and self.locked[1] == os.getpid():
            torch.cuda.cudart().cudaHostUnregister(self.locked[0])


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < 2**20:  # not worth a mapping of its own
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    pages = _LockedPages(-1, size)
    buffer = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0))
    pages.locked = (buffer.data_ptr(), os.getpid())
    return buffer
