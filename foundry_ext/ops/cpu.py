"""Settings of torch and glibc that make training on a CPU faster. docs/performance.md has their effect."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_KEEP_FREED_MEMORY = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# glibc can't report its settings, and `mallopt` stops it from raising the two thresholds by itself. So we
# restore its default, and the thresholds that it reaches once a program has freed large blocks.
_GLIBC_SETTINGS = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}
_MALLOC_VARIABLES = {"MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"}

_MATMULS = {"mm": ("default", "out"), "addmm": ("default", "out"), "addmm_": ("default",)}
# MKL is as fast on thin matrices, and torch 2.7's oneDNN gives wrong results for a strided row or column.
_SHORTEST_SIDE = 32

_tuning = threading.Lock()


@contextmanager
def tuned_cpu() -> Iterator[None]:
    """Tune the allocator and the matmul, for the whole process, until the outermost block ends."""
    if not _tuning.acquire(blocking=False):
        yield
        return
    try:
        with _keeping_freed_memory(), _onednn_matmuls():
            yield
    finally:
        _tuning.release()


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc unmaps a large block when it is freed, so each step would fault its gigabytes in again."""
    tuned_by_user = _MALLOC_VARIABLES & set(os.environ) or "glibc.malloc" in os.getenv("GLIBC_TUNABLES", "")
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEP_FREED_MEMORY.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _GLIBC_SETTINGS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@contextmanager
def _onednn_matmuls() -> Iterator[None]:
    """Where MKL is slow, send large float32 matmuls to oneDNN."""
    if not (_mkl_is_slow() and _precision_is_default() and _onednn_keeps_float32()):
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, overloads in _MATMULS.items():
            for overload in overloads:
                operator = getattr(getattr(torch.ops.aten, name), overload)
                # The last dispatch key before the device's, so torch's own kernel stays in place behind it.
                library.impl(operator, partial(_matmul, operator), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def _matmul(operator: Any, keys: DispatchKeySet, *tensors: Tensor, **options: Any) -> Tensor:
    keys = keys.remove(DispatchKey.BackendSelect)
    suits_onednn = (
        keys.highestPriorityTypeId() == DispatchKey.CPU
        and all(t.ndim == 2 and min(t.shape) >= _SHORTEST_SIDE for t in tensors[-2:])
        and _precision_is_default()
    )
    with _on_onednn() if suits_onednn else nullcontext():
        return operator.redispatch(keys, *tensors, **options)


@contextmanager
def _on_onednn() -> Iterator[None]:
    """torch's only switch to oneDNN for float32 is this precision, which also permits rounding to bf16."""
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _mkl_is_slow() -> bool:
    """True on AMD processors with AVX-512. Timing would let a resumed run choose, and round, differently."""
    if not torch.backends.mkl.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return platform.system() == "Linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _precision_is_default() -> bool:
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # Newer torch raises once someone has set a backend's own `fp32_precision`.
        return False


def _onednn_keeps_float32() -> bool:
    """oneDNN rounds to bf16 only with AMX, which AMD lacks. This trial is in case either changes."""
    matrix = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with _on_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(matrix @ identity, matrix) and torch.equal(identity @ matrix.T, matrix)
