"""The callback that holds a run's folders and saves the run as it goes."""

import logging
import shutil
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

from composer.core import Callback, Event, State
from composer.loggers import Logger

from foundry_ext.checkpoint.load.start import find_start
from foundry_ext.checkpoint.save.saver import BackgroundSaver
from foundry_ext.checkpoint.save.schedule import SaveSchedule
from foundry_ext.checkpoint.save.snapshot import SnapshotTaker
from foundry_ext.checkpoint.storage.catalog import Checkpoint, at_step, scan
from foundry_ext.checkpoint.storage.folder import RemoteFolder, open_save_folder
from foundry_ext.checkpoint.storage.lock import RunLock
from foundry_ext.checkpoint.storage.manifest import Manifest
from foundry_ext.checkpoint.storage.stores import open_store
from foundry_ext.checkpoint.storage.unsent import Unsent
from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.failures import operation_timeout
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime

log = logging.getLogger(__name__)


class Interrupted(SystemExit):
    """A second Ctrl-C, which waits neither for the step nor for a save."""


class Checkpointer(Callback):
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
        self._downloads = run_dir / ".downloads"
        self.folder = open_save_folder(config, run_dir, self._downloads)
        self.schedule = SaveSchedule(config.save_interval)
        unsent = Unsent(run_dir / "unsent", self.folder) if isinstance(self.folder, RemoteFolder) else None
        self.saver = BackgroundSaver(self.folder, unsent)
        self._lock = RunLock(self.ranks)
        try:
            self._lock.acquire(run_dir, self.folder.store, must_be_shared=self.folder.accepts_saves)
            if unsent is not None:
                unsent.recover(self.ranks)
            self.start = find_start(config, self.folder, run_dir, self._downloads, self.ranks)
        except BaseException:
            self._release()
            raise
        if self.start.first_load_path and not config.load_path:
            # Its frozen weights still came from there, so checkpoints and exports must go on holding them.
            config = config.model_copy(update={"load_path": self.start.first_load_path})
        self.config = config  # as checkpoints record it
        self.best_step: int | None = None  # under keep_best
        self.snapshots = SnapshotTaker(config, self.ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if not isinstance(error, Interrupted):
                self.saver.wait()
        except Exception as failure:  # The run is ending with another error, which this must not hide.
            log.error("The last save failed: %s", failure)
        finally:
            self.snapshots.free_memory()
            self._release()

    def _release(self) -> None:
        if self._lock.is_held:  # Otherwise the downloads may be another run's.
            self.remove_downloads()
        self._lock.release()

    def remove_downloads(self) -> None:
        shutil.rmtree(self._downloads, ignore_errors=True)

    def save(self, state: State, is_mid_step: bool = False) -> None:
        """Copy the last finished step, unless it is saved, and write it in the background.

        Args:
            state: The Trainer's.
            is_mid_step: Whether the loader has already been asked for the next step's batch.
        """
        if self.schedule.is_saved(state) or not self.folder.accepts_saves:
            return
        state.read_step()
        self.saver.wait_until_written()
        self._lock.check()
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
        self.schedule.mark_saved(state)
        if snapshot.refusal is not None:  # The rest of the step is worth keeping.
            self.saver.wait()
            raise snapshot.refusal

    def save_now(self, state: State, is_mid_step: bool = False) -> None:
        """Like `save`, but returns only once the checkpoint is whole."""
        self.save(state, is_mid_step)
        self.saver.wait()

    def save_if_changed(self, state: State) -> None:
        """For an evaluation that no checkpoint event follows."""
        if self.step_ranks.all_max(self.schedule.is_due)[0]:
            self.save_now(state)

    def find_best(self, saved_in: str) -> Checkpoint:
        """The verified checkpoint of `best_step`: in the save folder, or else where it was `saved_in`."""
        for location in (self.folder.store.uri(), saved_in):
            store = open_store(location, self._downloads)
            entries = self.ranks.on_first(partial(scan, store)).checkpoints(store)
            if best := at_step(entries, self.start.run_id, self.best_step):
                best.verify(self.ranks)
                return best
        raise CheckpointError(
            f"The best checkpoint, of step {self.best_step}, is no longer in {saved_in}. Put it back, or run "
            "the same command with keep_best=null patience=null to export the last step."
        )

    def fit_start(self, state: State, logger: Logger) -> None:
        self.schedule.start_clock()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.BATCH_CHECKPOINT)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.EPOCH_CHECKPOINT)

    def iteration_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.ITERATION_CHECKPOINT)

    def fit_end(self, state: State, logger: Logger) -> None:
        if self.schedule.saves_at_end:
            self.save(state)
        self.saver.wait()

    def _save_if_due(self, state: State, event: Event) -> None:
        self.schedule.advance(state, event)
        if not self.schedule.may_save(state, event):
            return
        # A failure or the clock reaches one rank first. All act on it after the same step.
        has_failed, is_due = self.step_ranks.all_max(self.saver.has_failed, self.schedule.is_due)
        self.schedule.is_due = False
        if has_failed:
            if isinstance(self.folder, RemoteFolder):  # The steps taken during an outage go to unsent/ too.
                self.save(state)
            self.saver.wait()  # raises the failure
        if is_due:
            self.saver.wait_for_room()
            self.save(state)
