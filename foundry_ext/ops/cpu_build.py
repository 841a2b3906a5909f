"""Compile the CPU kernels on first use and keep them in the user's cache folder."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch

from foundry_ext.files import cache_folder

_FLAGS = ["-O2", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast"]
# Named instruction sets and not -march=native, because unlike machines may share one cache folder.
_INSTRUCTIONS = {"AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"], "AVX2": ["-mavx2", "-mfma"]}


@functools.cache
def cpu_library(name: str = "attention") -> ctypes.CDLL | None:
    """`<name>_cpu.cpp` for this processor, or None, with a warning, if it can't be built."""
    try:
        return build_library(torch.backends.cpu.get_cpu_capability(), name)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        warnings.warn(
            f"The CPU kernels could not be built ({reason}), so slower ones with the same results run. "
            "Install g++, or set CXX to a C++ compiler with OpenMP.",
            stacklevel=1,  # one place, so that it is shown once for all kernels
        )
        return None


def build_library(capability: str, name: str = "attention") -> ctypes.CDLL:
    sources = [next(Path(__file__).parent.rglob(file)) for file in (f"{name}_cpu.cpp", "simd.h")]
    flags = [*_FLAGS, *_INSTRUCTIONS.get(capability, [])]
    system = [platform.machine(), platform.libc_ver()]
    recipe = repr([flags, system, [path.read_bytes() for path in sources]])
    cache, stem = cache_folder("kernels"), f"{name}-{_digest(recipe.encode())}"
    # Loading a truncated library ends the process with SIGBUS, so its name holds a digest of its content.
    for library in cache.glob(f"{stem}-*.so"):
        with contextlib.suppress(OSError):
            if library.name == f"{stem}-{_digest(library.read_bytes())}.so":
                return ctypes.CDLL(str(library))
            library.unlink()
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    with tempfile.TemporaryDirectory(dir=cache if _can_write(cache) else None) as folder:
        built = Path(folder) / f"{stem}.so"
        command = [*compiler, str(sources[0]), *flags, "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        loaded = ctypes.CDLL(str(built))
        if built.parent.parent == cache:
            built.replace(cache / f"{stem}-{_digest(built.read_bytes())}.so")  # atomic, so ranks may race
    return loaded


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
