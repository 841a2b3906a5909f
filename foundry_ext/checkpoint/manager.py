"""The callback that resumes a run, saves it as it goes, and stops it safely on a signal."""

import logging
import shutil
import signal
import sys
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from composer import Trainer
from composer.core import Callback, Event, State, Time, TimeUnit
from composer.loggers import Logger
from composer.utils import create_interval_scheduler

from foundry_ext.checkpoint.encoding import TreePath, encode
from foundry_ext.checkpoint.ignoring import drop_matching
from foundry_ext.checkpoint.load import restore
from foundry_ext.checkpoint.load.start import find_start, refusal
from foundry_ext.checkpoint.names import base_model, inner_model, named_tensors, tied_names
from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.save.assets import model_assets
from foundry_ext.checkpoint.save.collect import collect, train_loader
from foundry_ext.checkpoint.save.saving import BackgroundSaver, Snapshot
from foundry_ext.checkpoint.save.signals import StopRequest, shield_workers
from foundry_ext.checkpoint.save.writer import Stage
from foundry_ext.checkpoint.settings import Settings
from foundry_ext.checkpoint.storage.folder import RemoteFolder
from foundry_ext.checkpoint.storage.lock import FolderLock, Lease, sees_lock
from foundry_ext.checkpoint.storage.manifest import Manifest
from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.runtime import Runtime

log = logging.getLogger(__name__)


class Checkpoints(Callback):
    """Build it before any weights or data, call `restore` on the Trainer, and always call `release`.

    After a signal it saves and raises `SystemExit(128 + signal)` out of `Trainer.fit`.
    """

    def __init__(self, config: RunConfig, run_dir: Path, runtime: Runtime) -> None:
        self._config = config
        self._runtime = runtime
        self._ranks = Ranks()
        self._settings = Settings.of(config, run_dir)
        self._saver = BackgroundSaver(self._settings)
        self._stage = Stage()
        self._stop = StopRequest()
        self._locks: list[FolderLock | Lease] = []
        self._is_due = create_interval_scheduler(config.save_interval)
        self._is_owed = False
        self._saved_at: tuple[int, int] | None = None
        self._is_fitting = False
        self.interrupted: int | None = None
        try:
            self._lock(run_dir)
            self._start = find_start(config, self._settings, self._ranks)
        except BaseException:
            self.release()
            raise
        self.resume_step = self._start.step

    def restore(self, trainer: Trainer) -> None:
        state, start = trainer.state, self._start
        self._model = state.model
        saved, start.saved = start.saved, None
        if saved is None:
            return
        if start.continues and saved.state.get("data_fingerprint") not in (None, _data_fingerprint(state)):
            raise refusal(
                saved.uri, [start.data_moved or "the text in train_loader.dataset.path has changed"]
            )
        live, ties = named_tensors(state.model), self._ties
        # A checkpoint of a LoRA run may hold only the adapter; the model has already loaded the rest.
        frozen = {name for name, tensor in live.items() if not tensor.requires_grad and self._has_adapter}
        strict = self._config.load_strict_model_weights
        restore.check_weights(saved, live, ties, self._ranks, strict, start.ignored_weights | frozen)

        def load() -> None:
            restore.restore_weights(saved, live, ties)
            if saved.state.keys() & {"optimizers", "timestamp"}:
                shard_state = self._runtime.shard_optimizer_state
                restore.restore_optimizer(saved, state.optimizers[0], live, ties, shard_state)
            restore.restore_progress(saved, state, trainer.logger)

        self._ranks.each(load)
        shutil.rmtree(self._settings.scratch, ignore_errors=True)
        state.load_path = saved.uri
        if start.continues:
            self._saved_at, self._saver.last_uri = _position(state), saved.uri
        what = "the weights" if self.resume_step is None else f"step {self.resume_step}"
        log.info("Loaded %s from %s", what, saved.uri)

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
            self._stage = Stage()
            if self._locks:
                shutil.rmtree(self._settings.scratch, ignore_errors=True)
            while self._locks:
                self._locks.pop().release()

    def fit_start(self, state: State, logger: Logger) -> None:
        self._is_fitting = True
        self._model = state.model
        _ = self._assets, self._ties  # Made now, so that the first save stalls no longer than the others.
        for loader in (train_loader(state), *(each.dataloader.dataloader for each in state.evaluators)):
            shield_workers(loader)
        self._stop.listen()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._is_owed |= self._is_due(state, Event.BATCH_CHECKPOINT)
        # After an epoch's last batch the save waits for the epoch's end, and so for its evaluation.
        if state.dataloader_len is None or state.timestamp.batch_in_epoch != state.dataloader_len:
            self._settle(state)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        self._is_owed |= self._is_due(state, Event.EPOCH_CHECKPOINT)
        self._settle(state)

    def iteration_checkpoint(self, state: State, logger: Logger) -> None:
        self._is_owed |= self._is_due(state, Event.ITERATION_CHECKPOINT)
        self._settle(state)

    def before_dataloader(self, state: State, logger: Logger) -> None:
        """Stopping only here lets the callbacks after this one finish the step too."""
        if self.interrupted is None:
            return
        if self._ranks.is_first:
            cause, step = signal.Signals(self.interrupted).name, int(state.timestamp.batch)
            where = f"It is saved as {self._saver.last_uri}" if self._settings.saves else "It is not saved"
            print(f"{cause}: stopped after step {step}. {where}.", file=sys.stderr)
        self._ranks.largest(0)  # The launcher ends all ranks when one exits.
        raise SystemExit(128 + self.interrupted)

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        """An evaluation may outlast the time between SIGTERM and SIGKILL, so the save doesn't wait for it."""
        if self._is_fitting and self._ranks.largest(self._stop.number)[0]:
            self._save(state)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._is_fitting = False
        if Time.from_input(self._config.save_interval, TimeUnit.EPOCH).value > 0:  # as in Composer
            self._save(state)
        self._saver.wait()

    def _settle(self, state: State) -> None:
        """A signal or a failure reaches one rank first; all act on it after the same step."""
        stop, failed, owed = self._ranks.largest(
            self._stop.number, self._saver.has_failed, int(self._is_owed)
        )
        self._is_owed = False
        if failed:
            self._saver.wait()
        if owed or stop:
            self._save(state)
        if stop and state.timestamp < state.max_duration:
            self._saver.wait()
            self.interrupted = stop

    def _save(self, state: State) -> None:
        if self._saved_at == _position(state) or not self._settings.saves:
            return
        self._saver.wait()  # It is still reading the stage.
        self._ranks.on_first(self._check_lease)
        self._saver.start(self._snapshot(state))
        self._saved_at = _position(state)

    def _snapshot(self, state: State) -> Snapshot:
        config = self._config
        # Weights from load_path exist nowhere else that a resumed run would look.
        adapter_only = (
            self._has_adapter and config.model.get("should_save_peft_only") and not config.load_path
        )
        tree = collect(state, config.save_weights_only, trainable_only=bool(adapter_only))
        tree["data_fingerprint"] = _data_fingerprint(state)
        weights = list(tree["model"])
        for glob in drop_matching(tree, config.save_ignore_keys or []):
            if self._runtime.layout.pipeline == 1:  # Otherwise it may match on another stage.
                warnings.warn(f"save_ignore_keys: {glob} matches nothing.", stacklevel=2)
        tree["ignored_weights"] = {name: True for name in weights if name not in tree.get("model", {})}
        tensors: dict[TreePath, torch.Tensor] = {}
        encoded = encode({**tree, "tied": self._ties}, (), tensors)
        pieces = self._stage.copy(tensors, self._ranks)
        # Buffers and callbacks may hold infinities on purpose.
        learned = [
            piece for piece in pieces if piece.path[0] == "optimizers" or tensors[piece.path].requires_grad
        ]
        self._start.sequence += 1
        manifest = Manifest(
            name=self._ranks.broadcast(self._settings.name_at(state.timestamp)),
            run_id=self._start.run_id,
            sequence=self._start.sequence,
            step=int(state.timestamp.batch),
            complete="timestamp" in tree,
            config=without_secrets(config),
            files={},
        )
        return Snapshot(manifest, encoded, pieces, learned, self._assets)

    def _lock(self, run_dir: Path) -> None:
        folder = self._settings.folder

        def take() -> str | None:
            self._locks.append(lock := FolderLock(run_dir))
            if isinstance(folder, RemoteFolder):
                self._locks.append(Lease(folder.store))
                return None
            if folder.store.root.resolve() != run_dir.resolve():
                self._locks.append(lock := FolderLock(folder.store.root))
            return lock.token

        token = self._ranks.on_first(take)
        if token is None or not self._settings.saves:
            return
        seen = self._ranks.gather(self._ranks.is_first or sees_lock(Path(folder.store.uri()), token))
        if not all(seen):
            raise ConfigError(
                f"Rank {seen.index(False)} doesn't share the folder {folder.store.uri()} with rank 0, so no "
                "checkpoint there would be whole. Set save_folder to a shared disk, or to s3:// or gs://."
            )

    def _check_lease(self) -> None:
        for lock in self._locks:
            if isinstance(lock, Lease):
                lock.check()

    @cached_property
    def _assets(self) -> dict[str, bytes]:
        return model_assets(self._model) if self._ranks.is_first and self._settings.saves else {}

    @cached_property
    def _ties(self) -> list[list[str]]:
        return tied_names(named_tensors(self._model), self._ranks)

    @property
    def _has_adapter(self) -> bool:
        return inner_model(self._model) is not base_model(self._model)


def _position(state: State) -> tuple[int, int]:
    return int(state.timestamp.epoch), int(state.timestamp.batch)


def _data_fingerprint(state: State) -> Any:
    return getattr(train_loader(state), "fingerprint", None)
