"""Float32 matrix products at full speed on AMD processors with AVX-512.

torch multiplies with MKL, which reaches only part of their rate. oneDNN is about as fast as our kernel, but
torch's way into it can't add to a result, and copies the transposed operand of a weight's gradient.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch

from foundry_ext.ops.cpu_build import cpu_library


@contextlib.contextmanager
def fastest_products() -> Iterator[None]:
    """Where MKL is slow, `mm` and `addmm` run `products_cpu.cpp` meanwhile, in the whole process."""
    library = cpu_library("products", links_torch=True) if mkl_is_slow_here() else None
    with contextlib.nullcontext() if library is None else products_from(library):
        yield


@contextlib.contextmanager
def products_from(library: ctypes.CDLL) -> Iterator[None]:
    is_outermost = library.install()
    try:
        yield
    finally:
        if is_outermost:
            library.uninstall()


def mkl_is_slow_here() -> bool:
    """Decided by the processor's make and not by timing, so that a resumed run rounds alike."""
    if not torch.backends.mkl.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
