"""A side's end of the step benchmark: wait for a turn, time the step, report it."""

import json
import os
import resource
import socket
import time
from typing import Any

import torch

SOCKET_VARIABLE = "STEP_BENCHMARK_SOCKET"


class Turns:
    """The clock runs from one step's end to the next one's, so it covers loading and logging too."""

    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ[SOCKET_VARIABLE])
        self.line = connection.makefile("rw")
        self.profiler: Any = None
        self._wait()

    def end_step(self, loss: float) -> None:
        seconds = time.perf_counter() - self.started
        usage = resource.getrusage(resource.RUSAGE_SELF)
        report: dict[str, Any] = {
            "seconds": seconds,
            "loss": loss,
            "peak_bytes": _peak_bytes(),
            "kernel_seconds": usage.ru_stime - self.usage.ru_stime,
            "user_seconds": usage.ru_utime - self.usage.ru_utime,
            "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        }
        if self.profiler is not None:
            self.profiler.__exit__(None, None, None)
            report["operators"] = {e.key: e.self_cpu_time_total / 1e6 for e in self.profiler.key_averages()}
        print(json.dumps(report), file=self.line, flush=True)
        self._wait()

    def _wait(self) -> None:
        order = self.line.readline().strip()
        if not order:
            os._exit(0)  # The benchmark is over; a final save would only take time.
        self.profiler = torch.autograd.profiler.profile().__enter__() if order == "profile" else None
        self.usage = resource.getrusage(resource.RUSAGE_SELF)
        self.started = time.perf_counter()


def _peak_bytes() -> int:
    """The peak resident size. `ru_maxrss` would start from that of the process that launched us."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
