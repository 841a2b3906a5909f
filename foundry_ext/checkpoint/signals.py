"""Turn Ctrl-C, a hang-up or a scheduler's warning into a request that the run answers with a save."""

import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_DEBOUNCE_SECONDS = 2.0  # One key press can arrive several times, through a launcher and the terminal.


class StopRequest:
    def __init__(self) -> None:
        self.number = 0
        self.is_urgent = False
        self._since = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread() and not self._previous:
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            wanted = [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self._previous = {number: signal.signal(number, self._handle) for number in wanted}

    def stop_listening(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _DEBOUNCE_SECONDS:
            self.is_urgent = True  # Ctrl-C again: don't wait for the step or the save.
            raise SystemExit(128 + number)


def shield_workers(loader: Any) -> None:
    """Keep a loader's workers alive through a signal that is sent to the whole job.

    Terminals and cluster schedulers signal every process. Torch answers a worker's death by raising in
    the middle of the step, before the run can save.
    """
    if isinstance(loader, DataLoader) and not isinstance(loader.worker_init_fn, _ShieldedWorkerInit):
        loader.worker_init_fn = _ShieldedWorkerInit(loader.worker_init_fn)


@dataclass
class _ShieldedWorkerInit:
    original: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if hasattr(signal, "sigwaitinfo"):  # not on macOS
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            threading.Thread(target=_exit_on_signal_from, args=(os.getppid(),), daemon=True).start()
        if self.original is not None:
            self.original(worker)


def _exit_on_signal_from(parent: int) -> None:
    """End this worker when the run itself signals it, which is how a DataLoader shuts down."""
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
        pass
    os._exit(0)
