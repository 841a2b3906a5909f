"""Compile the CPU attention kernel on first use and keep it in the user's cache folder."""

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

_SOURCES = [Path(__file__).with_name(name) for name in ("attention_cpu.cpp", "attention_simd.h")]
_FLAGS = ["-O2", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast"]
# Named instruction sets and not -march=native, because unlike machines may share one cache folder.
_INSTRUCTIONS = {"AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"], "AVX2": ["-mavx2", "-mfma"]}


@functools.cache
def cpu_library() -> ctypes.CDLL | None:
    """The kernel for this processor, or None, with a warning, if it can't be built."""
    try:
        return build_library(torch.backends.cpu.get_cpu_capability())
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        warnings.warn(
            f"The CPU attention kernel could not be built ({reason}), so a slower one with the same results "
            "runs. Install g++, or set CXX to a C++ compiler with OpenMP.",
            stacklevel=2,
        )
        return None


def build_library(capability: str) -> ctypes.CDLL:
    flags = [*_FLAGS, *_INSTRUCTIONS.get(capability, [])]
    recipe = repr([flags, platform.machine(), platform.libc_ver(), [path.read_text() for path in _SOURCES]])
    library = _cache_folder() / f"attention-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:  # not built yet, or damaged
        pass
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    with tempfile.TemporaryDirectory(dir=library.parent if _can_write(library.parent) else None) as folder:
        built = Path(folder) / library.name
        command = [*compiler, *flags, str(_SOURCES[0]), "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        loaded = ctypes.CDLL(str(built))
        if built.parent.parent == library.parent:
            built.replace(library)  # atomic, so ranks may race
    return loaded


def _cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return caches.absolute() / "foundry_ext" / "kernels"


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
