"""The callback that resumes a run, saves it as it goes, and stops it safely on a signal."""

import logging
import shutil
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from composer import Trainer
from composer.core import Callback, Event, State
from composer.loggers import Logger
from torch import Tensor, nn

from foundry_ext.checkpoint.fingerprints import data_fingerprint
from foundry_ext.checkpoint.live_run import model_assets, named_tensors, train_loader
from foundry_ext.checkpoint.load.changes import changed_fields
from foundry_ext.checkpoint.load.legacy import is_from_0_1
from foundry_ext.checkpoint.load.restore import forget_progress, refuse_changed_inputs, restore
from foundry_ext.checkpoint.load.start import find_earlier, find_start
from foundry_ext.checkpoint.save import space
from foundry_ext.checkpoint.save.saver import BackgroundSaver
from foundry_ext.checkpoint.save.schedule import SaveSchedule
from foundry_ext.checkpoint.save.snapshot import SnapshotTaker
from foundry_ext.checkpoint.signals import StopRequest, shield_workers
from foundry_ext.checkpoint.storage.folder import RemoteFolder, open_save_folder
from foundry_ext.checkpoint.storage.lock import RunLock
from foundry_ext.checkpoint.storage.manifest import Manifest
from foundry_ext.checkpoint.storage.unsent import Unsent
from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.parallel.failures import operation_timeout
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import EarlyStop, Runtime

log = logging.getLogger(__name__)


class Checkpoints(Callback):
    """Build it before any weights or data, call `restore` on the Trainer, and always call `release`.

    After a signal it saves and raises `SystemExit(128 + signal)` out of `Trainer.fit`.
    """

    def __init__(self, config: RunConfig, run_dir: Path, runtime: Runtime) -> None:
        self._config, self._run_dir, self._runtime = config, run_dir, runtime
        self._ranks = ranks = Ranks()
        # For waits that involve no disk or upload.
        self._stepping = Ranks(timeout=operation_timeout(config.dist_timeout))
        self._downloads = run_dir / ".downloads"
        self._folder = open_save_folder(config, run_dir, self._downloads)
        self._schedule = SaveSchedule(config.save_interval)
        adapter_only = space.saves_adapter_only(config)
        ignore_keys = list(config.save_ignore_keys or [])
        self._snapshots = SnapshotTaker(ranks, config.save_weights_only, adapter_only, ignore_keys)
        unsent = Unsent(run_dir / "unsent", self._folder) if isinstance(self._folder, RemoteFolder) else None
        self._saver = BackgroundSaver(self._folder, unsent)
        self._stop = StopRequest()
        self._stop_signal = 0  # set once all ranks have agreed to stop
        self._is_fitting = False
        self._common_microbatches = 0  # how many of this step's every rank has
        self._lock = RunLock(ranks)
        try:
            self._lock.acquire(run_dir, self._folder.store, must_be_shared=self._folder.accepts_saves)
            if unsent is not None:
                unsent.recover(ranks)
            self._start = find_start(config, self._folder, run_dir, self._downloads, ranks)
        except BaseException:
            self.release()
            raise
        self.resume_step, self.continues = self._start.step, self._start.continues
        self.data_fingerprint = self._start.data_fingerprint
        self.has_legacy_sentinels = self._start.has_legacy_sentinels
        if self._start.first_load_path and not config.load_path:
            # Its frozen weights still came from there, so checkpoints and exports must go on holding them.
            self._config = config.model_copy(update={"load_path": self._start.first_load_path})
            self._snapshots.adapter_only = False

    @property
    def config(self) -> RunConfig:
        """As checkpoints record it."""
        return self._config

    def legacy_config(self, build: Callable[[], nn.Module | None]) -> dict[str, Any]:
        """The overrides that give a run from 0.1.0 the model that it has trained, where `build` doesn't."""
        start = self._start
        if start.continues and start.saved and is_from_0_1(start.saved.state) and (model := build()):
            changes = self._ranks.on_first(lambda: changed_fields(start.assets, model_assets(model)))
            start.legacy_config = {name: before for name, (before, _) in changes.items()}
        if start.legacy_config:
            kept = ", ".join(f"{name}: {value}" for name, value in start.legacy_config.items())
            warnings.warn(
                f"This run began under foundry_ext 0.1.0, and keeps {kept} in its model's config. A new run "
                "would take other values from the same files.",
                stacklevel=1,
            )
        return start.legacy_config or {}

    def overwritten(self, model: nn.Module) -> list[Tensor]:
        """The model's tensors that `restore` will fill from the run's own checkpoint."""
        start = self._start
        saved = start.saved.state.get("model", {}) if start.continues and start.saved else {}
        return [tensor for name, tensor in named_tensors(model).items() if name in saved] if saved else []

    def restore(self, trainer: Trainer) -> None:
        start, state = self._start, trainer.state
        fingerprint = self._ranks.on_first(lambda: data_fingerprint(train_loader(state)))
        if start.continues:
            refuse_changed_inputs(start, state, fingerprint, self._ranks)
        if start.saved is not None:
            self._load(trainer)
        if self._folder.accepts_saves:
            self._snapshots.prepare(state, fingerprint, start.legacy_config)
        if start.has_moved:  # Once config.yaml names the new save folder, nothing leads to the old one.
            self.save_now(state)

    def _load(self, trainer: Trainer) -> None:
        start, strict = self._start, self._config.load_strict_model_weights
        assert start.saved is not None
        restore(start, trainer, self._ranks, strict, self._runtime.shard_optimizer_state)
        uri, start.saved = start.saved.uri, None  # frees its tensors
        shutil.rmtree(self._downloads, ignore_errors=True)
        what = "the weights" if self.resume_step is None else f"step {self.resume_step}"
        log.info("Loaded %s from %s", what, uri)
        if start.continues and not start.has_moved:
            self._schedule.mark_saved(trainer.state)
            self._saver.last_uri = uri

    def go_back(self, trainer: Trainer, first: int, last: int) -> int:
        """Load the last checkpoint from before step `first`, or failing that `last`, and return its step."""
        self._saver.wait()
        start = find_earlier(self._folder, self._start.run_id, first, last, self._ranks)
        step = start.step or 0
        forget_progress(trainer.state)
        restore(start, trainer, self._ranks, True, self._runtime.shard_optimizer_state)
        shutil.rmtree(self._downloads, ignore_errors=True)
        self._schedule = SaveSchedule(self._config.save_interval)
        return step

    def check_space(self, state: State) -> None:
        sizes = space.live_sizes(state, self._ranks)
        manifests = self._folder.catalog().manifests.values() if self._ranks.is_first else []
        present = sum(manifest.run_id == self._start.run_id for manifest in manifests)
        self._ranks.on_first(lambda: space.check_space(self._config, self._run_dir, state, sizes, present))

    def save_now(self, state: State) -> None:
        """Save, and return once the checkpoint is whole."""
        self._save(state)
        self._saver.wait()

    def release(self) -> None:
        try:
            if not self._stop.is_urgent:
                self._saver.wait()
        except Exception as error:  # The run is already ending, with an error that this must not hide.
            log.error("The last save failed: %s", error)
        finally:
            self._stop.stop_listening()
            self._snapshots.free_memory()
            if self._lock.is_held:  # Otherwise the downloads may be another run's.
                shutil.rmtree(self._downloads, ignore_errors=True)
            self._lock.release()

    def fit_start(self, state: State, logger: Logger) -> None:
        self._is_fitting = True
        self._schedule.start_clock()
        for loader in (train_loader(state), *(each.dataloader.dataloader for each in state.evaluators)):
            shield_workers(loader)
        self._stop.listen()
        self._runtime.early_stop = EarlyStop(
            lambda: bool(self._stop.number), lambda is_cut_short: self._stop_if_cut_short(state, is_cut_short)
        )

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.BATCH_CHECKPOINT)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.EPOCH_CHECKPOINT)

    def iteration_checkpoint(self, state: State, logger: Logger) -> None:
        self._save_if_due(state, Event.ITERATION_CHECKPOINT)

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """Stopping only here lets the callbacks after this one finish the step too."""
        if self._stop_signal:
            self._exit(state)

    def before_forward(self, state: State, logger: Logger) -> None:
        """A step may outlast the time between SIGTERM and SIGKILL, so a stop drops the one under way."""
        rows = self._config.global_train_batch_size // self._runtime.layout.data_size
        if state.microbatch is None or rows <= state.device_train_microbatch_size:
            return
        index, count = state.microbatch
        if index == 0:  # A plugin's loader may give ranks different numbers of rows.
            self._common_microbatches = -self._stepping.all_max(-count)[0]
        elif index < self._common_microbatches and (stop := self._stepping.all_max(self._stop.number)[0]):
            self._drop_step(state, stop)

    def _stop_if_cut_short(self, state: State, is_cut_short: bool) -> None:
        stop, any_cut_short = self._stepping.all_max(self._stop.number, is_cut_short)
        if any_cut_short:
            self._drop_step(state, stop)

    def _drop_step(self, state: State, stop_signal: int) -> NoReturn:
        state.read_step()
        self._save(state, is_stopping=True, is_mid_step=True)
        self._saver.wait()
        self._stop_signal = stop_signal
        self._exit(state)

    def _exit(self, state: State) -> NoReturn:
        if self._ranks.is_first:
            cause, step = signal.Signals(self._stop_signal).name, int(state.timestamp.batch)
            where = f"saved as {self._saver.last_uri}" if self._folder.accepts_saves else "not saved"
            print(f"{cause}: stopped after step {step}. It is {where}.", file=sys.stderr)
        self._ranks.all_max(0)  # A barrier, since the launcher ends all ranks when one exits.
        raise SystemExit(128 + self._stop_signal)

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        """An evaluation may outlast the time between SIGTERM and SIGKILL, so the save doesn't wait for it."""
        if self._is_fitting and self._stepping.all_max(self._stop.number)[0]:
            self._save(state, is_stopping=True)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._is_fitting = False
        if self._schedule.saves_at_end:
            self._save(state)
        self._saver.wait()

    def _save_if_due(self, state: State, event: Event) -> None:
        if not self._schedule.advance(state, event):
            return
        # A signal or a failure reaches one rank first; all act on it after the same step.
        has_failed = self._saver.failure is not None
        stop, failed, due = self._stepping.all_max(self._stop.number, has_failed, self._schedule.is_due)
        self._schedule.is_due = False
        if failed:
            self._saver.wait()  # raises the failure
        if due or stop:
            self._save(state, is_stopping=bool(stop))
        if stop and state.timestamp < state.max_duration:
            self._saver.wait()
            self._stop_signal = stop

    def _save(self, state: State, is_stopping: bool = False, is_mid_step: bool = False) -> None:
        if self._schedule.is_saved(state) or not self._folder.accepts_saves:
            return
        state.read_step()
        if is_stopping:  # The kill may come before an earlier upload ends.
            self._saver.wait_until_written()
        else:
            self._saver.wait()
        self._lock.check()
        snapshot = self._snapshots.take(state, is_mid_step)
        self._start.sequence += 1
        manifest = Manifest(
            name=self._ranks.broadcast(self._folder.name_at(state.timestamp)),
            run_id=self._start.run_id,
            sequence=self._start.sequence,
            step=int(state.timestamp.batch),
            complete="timestamp" in snapshot.tree,
            config=without_secrets(self._config),
            files={},
        )
        self._saver.start(snapshot, manifest)
        self._schedule.mark_saved(state)
