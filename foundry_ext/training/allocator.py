"""Keep freed memory in the process, so that a CPU step doesn't fault its tensors in page by page.

glibc maps every large block afresh and unmaps it when it is freed. A training step makes the same
gigabytes of tensors each time, so the kernel ends up zeroing them all again, 4 KB at a time.
"""

import ctypes
import functools
import mmap
import os
import platform
import resource
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from <malloc.h>
_USER_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


@functools.cache
def tune_allocator() -> bool:
    """Tune this process's malloc for good; False where it isn't glibc's or the user has set it up."""
    if platform.libc_ver()[0] != "glibc" or _is_set_by_user():
        return False
    libc = ctypes.CDLL("libc.so.6")
    if not (libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1)):
        return False
    if _address_space_is_free():
        _ask_for_huge_pages(libc)
    return True


def _is_set_by_user() -> bool:
    return any(name in os.environ for name in _USER_SETTINGS) or "glibc.malloc" in os.environ.get(
        "GLIBC_TUNABLES", ""
    )


def _address_space_is_free() -> bool:
    """Whether memory that is reserved but never touched counts against no limit."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    try:
        strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False
    return not strict and all(limit == resource.RLIM_INFINITY for limit in limits)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap, untouched, and mark it for transparent huge pages.

    glibc's and torch's own switches for these are environment variables, read before a run can set them.
    """
    libc.malloc.restype = ctypes.c_void_p
    size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    address = libc.malloc(ctypes.c_size_t(size))
    if address:
        first_page = address + -address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
