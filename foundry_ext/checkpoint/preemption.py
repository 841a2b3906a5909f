"""Answer Ctrl-C, a hang-up or a scheduler's warning with a save, and then end the run."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import NoReturn

from composer.core import Callback, State
from composer.loggers import Logger
from torch.utils.data import DataLoader

from foundry_ext.checkpoint.checkpointer import Checkpointer, Interrupted, ends_epoch
from foundry_ext.checkpoint.live_run import train_loader
from foundry_ext.parallel.runtime import EarlyStop, Runtime

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_DEBOUNCE_SECONDS = 2.0  # One key press can arrive several times, through a launcher and the terminal.


class Preemption(Callback, AbstractContextManager):
    """After a signal to any rank, all ranks save and raise `SystemExit(128 + signal)` out of `Trainer.fit`.

    Use it as a context manager, and list it right after the checkpointer.

    Args:
        checkpointer: Makes the save.
        runtime: The devices that the run is on.
    """

    def __init__(self, checkpointer: Checkpointer, runtime: Runtime) -> None:
        self._checkpointer, self._runtime, self._ranks = checkpointer, runtime, checkpointer.step_ranks
        self._request = StopRequest()
        self._stop_signal = 0  # set once all ranks have agreed to stop and the step is saved
        self._is_fitting = self._has_fitted = False
        self._common_microbatches = 0  # how many of this step's every rank has

    def __exit__(self, *exception: object) -> None:
        self._request.stop_listening()

    def _agreed_signal(self) -> int:
        """The signal that any rank has received, or 0. All ranks ask at the same points of the run."""
        return self._ranks.all_max(self._request.number)[0]

    def fit_start(self, state: State, logger: Logger) -> None:
        self._is_fitting = True
        for loader in (train_loader(state), *(each.dataloader.dataloader for each in state.evaluators)):
            if isinstance(loader, DataLoader) and not self._has_fitted:
                loader.worker_init_fn = partial(_start_shielded, loader.worker_init_fn)
        self._has_fitted = True  # A rollback begins another fit.
        self._request.listen()

        def after_passes(is_cut_short: bool) -> None:
            if self._ranks.all_max(is_cut_short)[0]:
                self._drop_step(state, self._agreed_signal())

        self._runtime.early_stop = EarlyStop(lambda: bool(self._request.number), after_passes)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._is_fitting = False

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if not ends_epoch(state):
            self.epoch_checkpoint(state, logger)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        if number := self._agreed_signal():
            self._checkpointer.save_now(state)
            if state.timestamp < state.max_duration:
                self._stop_signal = number

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """Stopping only here lets the callbacks after this one finish the step too."""
        if self._stop_signal:
            self._exit(state, self._stop_signal)

    def before_forward(self, state: State, logger: Logger) -> None:
        """A step may outlast the time between SIGTERM and SIGKILL, so a stop drops the one under way."""
        rows = self._checkpointer.config.global_train_batch_size // self._runtime.layout.data_size
        if state.microbatch is None or rows <= state.device_train_microbatch_size:
            return
        index, count = state.microbatch
        if index == 0:  # A plugin's loader may give ranks different numbers of rows.
            self._common_microbatches = -self._ranks.all_max(-count)[0]
        elif index < self._common_microbatches and (number := self._agreed_signal()):
            self._drop_step(state, number)

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        """An evaluation may outlast the time between SIGTERM and SIGKILL, so the save doesn't wait for it."""
        if self._is_fitting and self._agreed_signal():
            self._checkpointer.save(state)

    def _drop_step(self, state: State, number: int) -> NoReturn:
        state.read_step()
        self._checkpointer.save_now(state, is_mid_step=True)
        self._exit(state, number)

    def _exit(self, state: State, number: int) -> NoReturn:
        checkpointer = self._checkpointer
        if self._ranks.is_first:
            cause, step = signal.Signals(number).name, int(state.timestamp.batch)
            last_uri = checkpointer.saver.last_uri
            where = f"saved as {last_uri}" if checkpointer.folder.accepts_saves else "not saved"
            print(f"{cause}: stopped after step {step}. It is {where}.", file=sys.stderr)
        checkpointer.ranks.all_max(0)  # A barrier, since the launcher ends all ranks when one exits.
        raise SystemExit(128 + number)


class StopRequest:
    """The first signal that this process has received. `number` is 0 until then."""

    def __init__(self) -> None:
        self.number = 0
        self._since = 0.0
        self._previous: dict[signal.Signals, Callable[[int, FrameType | None], object] | int | None] = {}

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
            raise Interrupted(128 + number)


def _start_shielded(original: Callable[[int], None] | None, worker: int) -> None:
    """Keep a loader's worker alive through a signal that is sent to the whole job.

    Terminals and cluster schedulers signal every process. Torch answers a worker's death by raising in
    the middle of the step, before the run can save.
    """
    if hasattr(signal, "sigwaitinfo"):  # not on macOS
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_exit_on_signal_from, args=(os.getppid(),), daemon=True).start()
    if original is not None:
        original(worker)


def _exit_on_signal_from(parent: int) -> None:
    """End this worker when the run itself signals it, which is how a DataLoader shuts down."""
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
        pass
    os._exit(0)
