"""Keep freed tensor memory in the process, so that a CPU step doesn't fault it in page by page.

glibc maps every large block afresh and unmaps it when it is freed. A training step makes the same
gigabytes of tensors each time, so the kernel ends up zeroing them all again, 4 KB at a time. Telling glibc
to keep them instead fragments its heap, and a heap reserved for huge pages makes `fork` fail.
"""

import contextlib
import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from foundry_ext.ops.cpu_build import cpu_library


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Large CPU tensors come from `ops/arena_cpu.cpp` from now on. Its unused pages go back at the end."""
    library = cpu_library("arena", links_torch=True) if _address_space_is_free() else None
    if library is None:
        yield
        return
    library.install(ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")))
    try:
        yield
    finally:
        library.release_unused()


def _address_space_is_free() -> bool:
    """Whether memory that is reserved but never touched counts against no limit."""
    if sys.platform != "linux":
        return False
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    try:
        strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False
    return not strict and all(limit == resource.RLIM_INFINITY for limit in limits)
