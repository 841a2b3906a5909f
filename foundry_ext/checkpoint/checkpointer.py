"""The callback that holds a run's folders and saves the run as it goes."""

import contextlib
import logging
import shutil
import time
from functools import partial
from pathlib import Path
from types import TracebackType

from composer.core import Callback, Event, State
from composer.loggers import Logger
from composer.utils import create_interval_scheduler

from foundry_ext.checkpoint.load.start import find_start
from foundry_ext.checkpoint.save.saver import BackgroundSaver
from foundry_ext.checkpoint.save.snapshot import SnapshotTaker
from foundry_ext.checkpoint.storage.catalog import Checkpoint, at_step, save_location, scan
from foundry_ext.checkpoint.storage.folder import LocalFolder, RemoteFolder
from foundry_ext.checkpoint.storage.lock import locked
from foundry_ext.checkpoint.storage.manifest import Manifest
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.config.values import split_time
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.failures import operation_timeout
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime

log = logging.getLogger(__name__)


class Interrupted(SystemExit):
    """A second Ctrl-C, which waits neither for the step nor for a save."""


class Checkpointer(Callback, contextlib.AbstractContextManager):
    """Locks the run's folders, finds where the run starts, and saves it at `save_interval` and at its end.

    Make it before any weights or data, use it as a context manager, and pass it to `resume` once there is
    a Trainer. Every rank calls each method.

    Args:
        config: The run's config, with its `run_name`.
        run_dir: The run folder.
        runtime: The devices that the run is on.
    """

    def __init__(self, config: RunConfig, run_dir: Path, runtime: Runtime) -> None:
        self.run_dir, self.runtime = run_dir, runtime
        self.ranks = Ranks()
        # For agreements between steps, which never wait for a disk or an upload.
        self.step_ranks = Ranks(timeout=operation_timeout(config.dist_timeout))
        store = Store(save_location(dict(config), run_dir), scratch=run_dir / ".downloads")
        self.folder = (RemoteFolder if store.is_remote else LocalFolder)(store, config, run_dir)
        self.saver = BackgroundSaver(self.folder)
        with contextlib.ExitStack() as held:
            self._lease = held.enter_context(locked(run_dir, store, self.folder.accepts_saves, self.ranks))
            self.ranks.each(self.remove_downloads)  # What a killed run left may be out of date.
            if self.ranks.is_first:
                held.callback(self.remove_downloads)
            if isinstance(self.folder, RemoteFolder):
                self.folder.recover(self.ranks)
            self.start = find_start(config, self.folder, run_dir, self.ranks)
            self._held = held.pop_all()
        if self.start.continues and not config.load_path and self.start.config.get("load_path"):
            # Its frozen weights still came from there, so checkpoints and exports must go on holding them.
            config = config.model_copy(update={"load_path": self.start.config["load_path"]})
        self.config = config  # as checkpoints record it
        self.best_step: int | None = None  # under keep_best
        self.snapshots = SnapshotTaker(config, self.ranks)
        self.restart_schedule()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if not isinstance(error, Interrupted):
                self.saver.wait()
        except Exception as failure:  # The run is ending with another error, which this must not hide.
            log.error("The last save failed: %s", failure)
        finally:
            self.snapshots.buffers.clear()
            self._held.close()

    def remove_downloads(self) -> None:
        shutil.rmtree(self.folder.store.scratch, ignore_errors=True)

    def restart_schedule(self) -> None:
        """Forget which step was saved last, and when."""
        self._ends_interval = create_interval_scheduler(self.config.save_interval)
        self._saved_at: tuple[int, int] | None = None
        self._is_due, self._since = False, time.monotonic()

    def mark_saved(self, state: State) -> None:
        self._saved_at = _position(state)
        self._is_due, self._since = False, time.monotonic()

    def mark_changed(self, state: State, must_save: bool = False) -> None:
        """A callback's state has changed within this step, so a save that it has had is made again."""
        self._is_due |= must_save or self._saved_at == _position(state)
        self._saved_at = None

    def save(self, state: State, is_mid_step: bool = False) -> None:
        """Copy the last finished step, unless it is saved, and write it in the background.

        Args:
            state: The Trainer's.
            is_mid_step: Whether the loader has already been asked for the next step's batch.
        """
        if self._saved_at == _position(state) or not self.folder.accepts_saves:
            return
        state.read_step()
        self.saver.wait_until_written()
        self.ranks.each(self._lease.check if self._lease else lambda: None)
        snapshot = self.snapshots.take(state, is_mid_step)
        self.start.sequence += 1
        manifest = Manifest(
            name=self.ranks.broadcast(self.folder.name_at(state.timestamp)),
            run_id=self.start.run_id,
            sequence=self.start.sequence,
            step=int(state.timestamp.batch),
            complete="timestamp" in snapshot.tree,
            config=without_secrets(self.config),
            files={},
            best_step=self.best_step,
        )
        self.saver.start(snapshot, manifest)
        self.mark_saved(state)
        if snapshot.refusal is not None:  # The rest of the step is worth keeping.
            self.saver.wait()
            raise snapshot.refusal

    def save_now(self, state: State, is_mid_step: bool = False) -> None:
        """Like `save`, but returns only once the checkpoint is whole."""
        self.save(state, is_mid_step)
        self.saver.wait()

    def save_if_changed(self, state: State) -> None:
        """For an evaluation that no checkpoint event follows."""
        if self.step_ranks.all_max(self._is_due)[0]:
            self.save_now(state)

    def find_best(self, saved_in: str) -> Checkpoint:
        """The verified checkpoint of `best_step`: in the save folder, or else where it was `saved_in`."""
        for location in (self.folder.store.uri(), saved_in):
            store = self.folder.store.at(location)
            entries = self.ranks.on_first(partial(scan, store)).checkpoints(store)
            if best := at_step(entries, self.start.run_id, self.best_step):
                best.verify(self.ranks)
                return best
        raise CheckpointError(
            f"The best checkpoint, of step {self.best_step}, is no longer in {saved_in}. Put it back, or run "
            "the same command with keep_best=null patience=null to export the last step."
        )

    def fit_start(self, state: State, logger: Logger) -> None:
        self._since = time.monotonic()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.BATCH_CHECKPOINT)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.EPOCH_CHECKPOINT)

    def iteration_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.ITERATION_CHECKPOINT)

    def fit_end(self, state: State, logger: Logger) -> None:
        if split_time(self.config.save_interval)[0] > 0:  # as in Composer
            self.save(state)
        self.saver.wait()

    def _save_if_due(self, state: State, event: Event) -> None:
        amount, unit = split_time(self.config.save_interval)
        if unit == "sec" and amount:  # By the clock, since Composer's seconds leave evaluations out.
            self._is_due |= time.monotonic() - self._since >= amount
        else:
            self._is_due |= self._ends_interval(state, event)
        if event == Event.BATCH_CHECKPOINT and ends_epoch(state):
            return
        # A failure or the clock reaches one rank first. All act on it after the same step.
        has_failed, is_due = self.step_ranks.all_max(self.saver.has_failed, self._is_due)
        self._is_due = False
        if has_failed:
            if self.folder.store.is_remote:  # The steps taken during an outage go to unsent/ too.
                self.save(state)
            self.saver.wait()  # raises the failure
        if is_due:
            self.saver.wait_for_room()
            self.save(state)


def ends_epoch(state: State) -> bool:
    """After an epoch's last batch a save waits for the epoch's end, and so for its evaluation."""
    return state.dataloader_len is not None and state.timestamp.batch_in_epoch == state.dataloader_len


def _position(state: State) -> tuple[int, int]:
    return int(state.timestamp.epoch), int(state.timestamp.batch)
