"""Decide where a run starts: at its own newest checkpoint, at `load_path`, or at the beginning."""

import json
import logging
import os
import shlex
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from composer.utils import get_file
from torch import Tensor, nn

from foundry_ext.checkpoint.live_run import named_tensors
from foundry_ext.checkpoint.load import migrations
from foundry_ext.checkpoint.load.changes import breaking_changes, is_data_path
from foundry_ext.checkpoint.load.composer_format import open_composer
from foundry_ext.checkpoint.load.reader import SavedState
from foundry_ext.checkpoint.state_tree import drop_matching, is_matched
from foundry_ext.checkpoint.storage import catalog
from foundry_ext.checkpoint.storage.catalog import Checkpoint
from foundry_ext.checkpoint.storage.folder import SaveFolder
from foundry_ext.checkpoint.storage.manifest import METADATA
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.redaction import hide_in_text

log = logging.getLogger(__name__)

# What Composer's own checkpoints hold. A glob in load_ignore_keys may name these, though ours lack some.
_COMPOSER_PARTS = (
    *("optimizers", "schedulers", "algorithms", "callbacks", "scaler", "timestamp", "dataset_state", "rng"),
    *("train_metrics", "eval_metrics", "run_name", "rank_zero_seed", "integrations", "metadata"),
)
_FOUNDRYS_LATEST = ("latest-rank0.pt", "latest-sharded-rank0")


@dataclass
class Start:
    """Where a run starts. With no `saved`, that is the beginning."""

    run_id: str
    sequence: int  # the highest in the save folder
    saved: SavedState | None = None
    step: int | None = None  # None if the run's progress isn't loaded
    continues: bool = False  # whether `saved` is this run's own
    config: dict[str, Any] = field(default_factory=dict)  # that `saved` was trained with, if it is ours
    has_moved: bool = False  # whether it is in a save folder that the run has left
    ignored_weights: set[str] = field(default_factory=set)  # by load_ignore_keys
    assets: dict[str, bytes] = field(default_factory=dict)  # of `saved`, on the first rank
    data_moved: str | None = None  # a change of path, which is harmless if the text proves the same
    has_legacy_sentinels: bool = False  # whether the weights have learnt those of 0.1.0

    def overwritten(self, model: nn.Module) -> list[Tensor]:
        """The model's tensors that `resume` will fill from the run's own checkpoint."""
        if not self.continues or self.saved is None:
            return []
        stored = self.saved.state.get("model", {})
        return [tensor for name, tensor in named_tensors(model).items() if name in stored]

    def open(self, source: Checkpoint | Store, trust_pickle: bool, ranks: Ranks) -> SavedState:
        """Start from one of our checkpoints, or from a store whose root is one of Composer's."""
        if isinstance(source, Store):
            self.saved = ranks.each(lambda: open_composer(source, trust_pickle))
        else:
            self.saved = ranks.each(lambda: migrations.open_checkpoint(source, trust_pickle))
            self.config = source.manifest.config
            self.assets = ranks.each(lambda: migrations.migrated_assets(source) if ranks.is_first else {})
            self.has_legacy_sentinels = ranks.broadcast(migrations.has_legacy_sentinels(self.assets))
        self.step = _step_of(self.saved)
        return self.saved


def find_start(config: RunConfig, folder: SaveFolder, run_dir: Path, ranks: Ranks) -> Start:
    if config.autoresume and config.save_weights_only:
        raise ConfigError(
            "autoresume needs the optimizer and the data position, which save_weights_only leaves out. "
            "Turn one of them off."
        )
    resumes = config.autoresume
    if resumes is None:
        has_fixed_folder = any((config.run_name, config.run_dir, config.save_folder))
        resumes = has_fixed_folder and not config.save_overwrite and not config.save_weights_only

    found = ranks.on_first(folder.catalog)
    entries, unreadable = _own(found.checkpoints(folder.store), config), found.unreadable
    if resumes:
        left, left_unreadable = _left_behind(config, folder.store, entries, run_dir, ranks)
        run_ids = {entry.manifest.run_id for entry in entries}
        if not entries:
            unreadable = unreadable + left_unreadable
        entries += [entry for entry in left if not run_ids or entry.manifest.run_id in run_ids]
    manifests = [*found.manifests.values(), *(entry.manifest for entry in entries)]
    sequence = max((manifest.sequence for manifest in manifests), default=0)
    start = Start(ranks.broadcast(uuid.uuid4().hex), sequence)

    if resumes:
        candidates = catalog.lineage(entries)
        if entry := catalog.first_whole(candidates, unreadable, ranks):
            damaged = candidates[: candidates.index(entry)]
            folder.damaged = {other.name for other in damaged if other.store is folder.store}
            start.has_moved = entry.store is not folder.store
            return _continuing(entry, config, run_dir, start, ranks)
        # The checkpoint that Foundry itself would resume from, for a run that it began.
        for name in [folder.latest] if config.save_latest_filename else _FOUNDRYS_LATEST:
            store = folder.store.at(folder.store.uri(name)).follow_link()
            if ranks.on_first(lambda: METADATA in store.files(0) or store.is_file()):  # noqa: B023
                start.open(store, config.load_trust_pickle, ranks)
                return start
    if config.load_path:
        _load_path(
            config, catalog.expand(config.load_path, folder.run_name), folder.store.scratch, start, ranks
        )

    last_step = max((entry.manifest.step for entry in entries), default=0)
    if last_step > (start.step or 0) and folder.accepts_saves and not config.save_overwrite:
        raise ConfigError(
            f"{folder.store.uri()} already has checkpoints, up to step {last_step}. "
            "Set autoresume: true to continue that run, save_overwrite: true to replace them as this run "
            "goes, or choose another folder."
        )
    return start


def refusal(
    config: RunConfig,
    run_dir: Path,
    uri: str,
    step: int | None,
    changes: list[str],
    left_out: Sequence[str] = (),
) -> ConfigError:
    """Says why a run can't continue, and how a new one goes on from its checkpoint at `uri`.

    The changes may be the user's, or corrections since the release that saved it. `left_out` are globs of
    the state that the new run can't load.
    """
    suffix = f"-from-{step}"
    settings = {"run_name": f"{config.run_name}{suffix}", "run_dir": f"{os.path.abspath(run_dir)}{suffix}"}
    if config.save_folder:
        settings["save_folder"] = config.save_folder.rstrip("/") + suffix
    settings["load_path"] = uri
    if config.load_weights_only:  # This and the next were meant for the run's first load_path.
        settings["load_weights_only"] = "false"
    if config.load_ignore_keys or left_out:
        settings["load_ignore_keys"] = json.dumps(list(left_out))
    words = shlex.join(f"{key}={value}" for key, value in settings.items())
    return ConfigError(
        f"This run can't continue from {uri}, because {'; '.join(changes)}. If you made that change, you "
        "can undo it. To go on from that checkpoint in a new run folder, add this to the same command:\n"
        f"  {hide_in_text(words)}"
    )


def _own(entries: list[Checkpoint], config: RunConfig) -> list[Checkpoint]:
    """Several runs share a folder if its checkpoints are named after their run."""

    def is_anothers(saved: dict[str, Any]) -> bool:
        names = (config.save_filename, saved.get("save_filename"))
        return saved.get("run_name") != config.run_name and any(
            "{run_name}" in (name or "") for name in names
        )

    return [entry for entry in entries if not is_anothers(entry.manifest.config)]


def _left_behind(
    config: RunConfig, current: Store, entries: list[Checkpoint], run_dir: Path, ranks: Ranks
) -> tuple[list[Checkpoint], list[str]]:
    """The checkpoints in the save folder that this run folder had before, and the faults of any others."""
    before = ranks.on_first(lambda: catalog.last_config(run_dir))
    is_new_start = config.load_path and without_secrets(config)["load_path"] != before.get("load_path")
    if not before or is_new_start or catalog.were_saved_under(entries, before):
        return [], []
    store = current.at(ranks.on_first(lambda: catalog.save_location(before, run_dir)))
    if store.real_uri() in (current.real_uri(), hide_in_text(current.real_uri())):
        return [], []
    try:
        found = ranks.on_first(lambda: catalog.scan(store))
    except CheckpointError as error:
        raise CheckpointError(
            f"{error} The run saved there until now. To go on without it, remove {run_dir / 'config.yaml'}."
        ) from error
    return _own(found.checkpoints(store), config), found.unreadable


def _continuing(entry: Checkpoint, config: RunConfig, run_dir: Path, start: Start, ranks: Ranks) -> Start:
    if not entry.manifest.complete:
        raise ConfigError(
            f"{entry.uri} was saved without the run's progress, so the run can't continue from it. "
            "To start from its weights, name it as load_path and choose another run_dir and save_folder."
        )
    saved = start.open(entry, config.load_trust_pickle, ranks)
    changes = breaking_changes(entry.manifest.config, config)
    if saved.state.get("data_fingerprint"):
        start.data_moved = "; ".join(changes.pop(key) for key in list(changes) if is_data_path(key))
    if changes:
        left_out = ["state/optimizers"] if "optimizer.name" in changes else []
        raise refusal(config, run_dir, entry.uri, entry.manifest.step, list(changes.values()), left_out)
    if config.load_path:
        log.info("The run has a checkpoint of its own, so load_path no longer applies.")
    start.run_id, start.continues = entry.manifest.run_id, True
    return start


def _load_path(config: RunConfig, location: str, scratch: Path, start: Start, ranks: Ranks) -> None:
    if location.startswith(("http://", "https://")):
        location = _download(location, scratch, ranks)
    saved = start.open(catalog.locate(location, scratch, ranks), config.load_trust_pickle, ranks)
    weights = set(saved.state.get("model", {}))
    for glob in drop_matching(saved.state, config.load_ignore_keys or []):
        parts = [*(f"state/{part}" for part in _COMPOSER_PARTS), *saved.state.get("unstorable", [])]
        if not any(is_matched(part, [glob]) for part in parts):
            raise ConfigError(
                f"load_ignore_keys: {glob} matches nothing in {saved.uri}. Remove it, or name a part such as "
                "state/optimizers or state/model/*lm_head*."
            )
    start.ignored_weights = weights - set(saved.state.get("model", {}))
    if config.load_weights_only:
        saved.state = {"model": saved.state.get("model", {})}
    start.step = _step_of(saved)


def _download(url: str, scratch: Path, ranks: Ranks) -> str:
    path = scratch / f"rank{ranks.rank}" / url.partition("?")[0].rpartition("/")[2]

    def download() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            get_file(url, str(path), overwrite=True, progress_bar=False)
        except OSError as error:  # Its text may repeat a signed URL's query.
            raise CheckpointError(
                f"Could not download load_path {hide_in_text(url)} ({type(error).__name__})."
            ) from None

    ranks.each(download)
    return str(path)


def _step_of(saved: SavedState) -> int | None:
    return saved.state.get("timestamp", {}).get("Timestamp", {}).get("batch")
