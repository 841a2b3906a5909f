"""Compile the CPU kernels on first use and keep them in the user's cache folder."""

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
    library = cache_folder("kernels") / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:  # not built yet, or damaged
        pass
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    with tempfile.TemporaryDirectory(dir=library.parent if _can_write(library.parent) else None) as folder:
        built = Path(folder) / library.name
        command = [*compiler, str(sources[0]), *flags, "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        loaded = ctypes.CDLL(str(built))
        if built.parent.parent == library.parent:
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(library)  # atomic, so ranks may race
    return loaded


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
