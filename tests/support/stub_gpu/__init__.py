"""Runs code on a GPU that computes nothing. Its values are made up; its crashes and counts are real."""

import importlib.metadata
import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Card:
    sm: int
    gib: float
    ranks: int = 1  # the process plays the first of these, over torch's fake process group
    assembles: bool = False  # whether Triton goes on to machine code, which takes most of its time


H100, A100, SM_86, T4 = Card(90, 79.2), Card(80, 79.2), Card(86, 24), Card(75, 15)


def why_unavailable():
    if not (sys.platform == "linux" and shutil.which("g++") and importlib.util.find_spec("triton")):
        return "the stub GPU needs Linux, g++ and Triton"
    if not importlib.metadata.version("torch").startswith("2.9."):
        return "the stub GPU answers the calls of torch 2.9"
    return None


class StubGpu:
    """A process with the stub driver and the libraries loaded, which forks for each call of `run`."""

    def __init__(self):
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "foundry_ext" / "stub_gpu"
        environment = {
            "LD_PRELOAD": str(_built_driver(cache)),
            "TRITON_LIBCUDA_PATH": str(cache),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",  # The stub maps no virtual memory.
            "PYTORCH_ALLOC_CONF": "expandable_segments:False",
            "PJRT_DEVICE": "CPU",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.support.stub_gpu.server"],
            cwd=Path(__file__).parents[3],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def run(self, card, function, *args):
        """`function(*args)` in a new process on `card`. The function must be importable."""
        pickle.dump((card, pickle.dumps((function, args))), self._server.stdin)
        self._server.stdin.flush()
        failure, result = pickle.load(self._server.stdout)
        assert failure is None, failure
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()


def _built_driver(folder):
    source, library = Path(__file__).with_name("driver.cpp"), folder / "libcuda.so.1"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(parents=True, exist_ok=True)
        headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            built = Path(draft) / library.name
            options = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}"]
            subprocess.run(["g++", *options, source, "-o", built], check=True)
            shutil.copy(built, folder / "libcuda.so")  # the name that Triton links against
            built.replace(library)
    return library
