"""What a save folder holds, which checkpoint a path or URI means, and whether it is whole."""

import contextlib
import os
import re
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from composer.core import Timestamp
from composer.utils import format_name_with_dist, format_name_with_dist_and_time

from foundry_ext.checkpoint.storage.manifest import (
    ASSETS,
    MANIFEST,
    METADATA,
    STARTED,
    STATE,
    DamagedCheckpoint,
    FileRecord,
    Manifest,
)
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError, nearest_hint
from foundry_ext.parallel.ranks import Ranks

_DEEPEST = 4  # how many folders down to look for checkpoints that another save_filename named
_MOST_HELD_FILES = 512  # Many systems let a process open only 1,024.
_TRIES = 10


class _Superseded(CheckpointError):
    """A live run has renamed or deleted a checkpoint since it was listed."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint with a readable manifest. `name` is its folder within `store`."""

    store: Store
    name: str
    manifest: Manifest
    _held: dict[str, int] = field(default_factory=dict, compare=False, repr=False)  # descriptors, by file

    @property
    def uri(self) -> str:
        return self.store.uri(self.name)

    def open(self, file: str) -> BinaryIO:
        if file in self._held:
            os.lseek(self._held[file], 0, os.SEEK_SET)
            return open(self._held[file], "rb", closefd=False)
        try:
            if file not in self.manifest.files:
                raise FileNotFoundError
            return self.store.fetch(join(self.name, file)).open("rb")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{self.uri}/{file} is missing") from None

    def read(self, file: str) -> bytes:
        with self.open(file) as stream:
            return stream.read()

    def assets(self) -> dict[str, bytes]:
        files = [file for file in self.manifest.files if file.startswith(f"{ASSETS}/")]
        return {file.removeprefix(f"{ASSETS}/"): self.read(file) for file in files}

    def verify(self, ranks: Ranks) -> None:
        """Raise DamagedCheckpoint, on every rank, unless each file is as saved. Ranks share the reading.

        Files on a disk are held open from here on, so they can be read even if their run deletes them.
        """

        def hold_files() -> None:
            for file in self.manifest.files:  # Every rank must also see the files that others check.
                with self.open(file) as stream:
                    if file not in self._held and len(self._held) < _MOST_HELD_FILES:
                        self._held[file] = os.dup(stream.fileno())
                        weakref.finalize(self, os.close, self._held[file])

        def check_own_share() -> None:
            for file in self.manifest.files:
                # A rank takes the files of its own number, as it will need those on the same layout.
                shards = re.fullmatch(r"__(\d+)_\d+\.distcp", file)
                if int(shards[1] if shards else 0) % ranks.size == ranks.rank:
                    self._check(file)

        try:
            if not self.store.is_remote:
                ranks.each(hold_files)
            ranks.each(check_own_share)
        except DamagedCheckpoint:
            if not ranks.on_first(self.is_still_there):
                raise _Superseded(f"{self.uri} was deleted while it was being opened.") from None
            raise

    def _check(self, file: str) -> None:
        with self.open(file) as stream:
            found, saved = FileRecord.of_stream(stream), self.manifest.files[file]
        if found.size != saved.size:
            raise DamagedCheckpoint(f"{self.uri}/{file} has {found.size} bytes where {saved.size} were saved")
        if found != saved:
            raise DamagedCheckpoint(f"{self.uri}/{file} was altered after it was saved")

    def whole_files(self) -> list[str]:
        whole = []
        for file in self.manifest.files:
            with contextlib.suppress(DamagedCheckpoint):
                self._check(file)
                whole.append(file)
        return whole

    def is_still_there(self) -> bool:
        """Its run, or a person, may have moved, deleted or replaced it."""
        try:
            found = read_manifest(self.store, self.name)
        except (OSError, DamagedCheckpoint):
            return False
        return (found.run_id, found.sequence) == (self.manifest.run_id, self.manifest.sequence)


@dataclass
class Catalog:
    """What a save folder holds. `manifests` are by their folders' names."""

    manifests: dict[str, Manifest] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)  # what is wrong with each
    unfinished: list[str] = field(default_factory=list)  # names of saves that were cut short

    def checkpoints(self, store: Store) -> list[Checkpoint]:
        return [Checkpoint(store, name, manifest) for name, manifest in self.manifests.items()]


def scan(store: Store, depth: int = 1) -> Catalog:
    """List the checkpoints that are `depth` folders down, or as far down as their own names say.

    Any other belongs to a save folder inside this one.
    """
    catalog = Catalog()
    files = set(store.files(max(depth, _DEEPEST)))
    for name in sorted({file.rpartition("/")[0] for file in files} - {""}):
        is_at_depth = name.count("/") + 1 == depth
        has_our_files = {join(name, STATE), join(name, METADATA)} <= files
        if join(name, MANIFEST) in files and (is_at_depth or has_our_files):
            try:
                manifest = read_manifest(store, name)
            except FileNotFoundError:  # A live run has just deleted it.
                continue
            except DamagedCheckpoint as damage:
                if has_our_files and is_at_depth:  # otherwise it may be some other program's manifest.json
                    catalog.unreadable.append(str(damage))
                continue
            if name.count("/") == manifest.name.count("/") or (is_at_depth and "/" not in name):
                catalog.manifests[name] = manifest
        elif is_at_depth and join(name, STARTED) in files:
            catalog.unfinished.append(name)
        elif is_at_depth and has_our_files:
            catalog.unreadable.append(f"{store.uri(name)}/{MANIFEST} is missing")
    return catalog


def read_manifest(store: Store, name: str) -> Manifest:
    return Manifest.parse(store.read(join(name, MANIFEST)), store.uri(name))


def lineage(entries: list[Checkpoint], run_id: str | None = None) -> list[Checkpoint]:
    """The checkpoints of one run, by default the run that saved last, newest first.

    Those that a rollback undid are left out: a later save of an earlier step has abandoned them.
    """
    kept: list[Checkpoint] = []
    for entry in sorted(entries, key=lambda each: (each.manifest.sequence, each.manifest.step), reverse=True):
        run_id = run_id or entry.manifest.run_id
        if entry.manifest.run_id == run_id and (not kept or entry.manifest.step <= kept[-1].manifest.step):
            kept.append(entry)
    return kept


def at_step(entries: list[Checkpoint], run_id: str, step: int | None) -> Checkpoint | None:
    """A run's latest save of that step."""
    found = [entry for entry in entries if (entry.manifest.run_id, entry.manifest.step) == (run_id, step)]
    return max(found, key=lambda entry: entry.manifest.sequence, default=None)


def expand(text: str, run_name: str, timestamp: Timestamp | None = None) -> str:
    """Fill in Composer's placeholders. All ranks share one checkpoint, so it is named as on the first."""
    text = re.sub(r"\{(?:local_|node_)?rank(?::([^}]*))?\}", lambda match: format(0, match[1] or ""), text)
    if timestamp is None:
        return format_name_with_dist(text, run_name)
    return format_name_with_dist_and_time(text, run_name, timestamp)


def last_config(run_dir: Path) -> dict[str, Any]:
    """What the last run in this folder wrote to config.yaml, or nothing."""
    try:
        config = yaml.safe_load((run_dir / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def save_location(config: Mapping[str, Any], run_dir: Path) -> str:
    if not config.get("save_folder"):
        return str(run_dir / "checkpoints")
    return expand(config["save_folder"], config.get("run_name") or run_dir.name)


def join(folder: str, file: str) -> str:
    return f"{folder}/{file}" if folder else file


def were_saved_under(entries: list[Checkpoint], config: dict[str, Any]) -> bool:
    """Whether these are in the config's save folder or, as in a run folder that was copied, a copy of it."""
    newest = lineage(entries)[:1]
    return any(entry.manifest.config.get("save_folder") == config.get("save_folder") for entry in newest)


def locate(location: str, scratch: Path, ranks: Ranks, best: bool = False) -> Checkpoint | Store:
    """One of our checkpoints, verified, or else the store whose root is a checkpoint of Composer's.

    `location` may also be a save folder or a run folder, which mean their newest whole checkpoint or, with
    `best`, the one that `keep_best` chose. Its run may be saving and deleting checkpoints meanwhile.
    """
    for _ in range(_TRIES):
        with contextlib.suppress(_Superseded):
            return _locate(Store(location, scratch).follow_link(), ranks, best)
    return _locate(Store(location, scratch).follow_link(), ranks, best)


def _locate(store: Store, ranks: Ranks, best: bool) -> Checkpoint | Store:
    files = set(ranks.on_first(lambda: store.files(0)))
    try:
        if MANIFEST in files:
            entry = Checkpoint(store, "", ranks.on_first(lambda: read_manifest(store, "")))
            entry.verify(ranks)
            return entry
        if STARTED in files or {STATE, METADATA} <= files:
            raise DamagedCheckpoint(f"{store.uri()}/{MANIFEST} is missing, so that save may be unfinished")
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(
            f"{damage}. Name an earlier checkpoint, or the folder that holds them."
        ) from None
    if METADATA in files or ranks.on_first(store.is_file):
        return store

    places = [store.uri(), store.uri("checkpoints")]
    if not store.is_remote:
        places.insert(1, ranks.on_first(lambda: _saved_to(store)))
    for folder in map(store.at, dict.fromkeys(places)):
        catalog = ranks.on_first(partial(scan, folder))
        if not catalog.manifests:  # One listing can miss both a new checkpoint and the one that it replaces.
            catalog = ranks.on_first(partial(scan, folder))
        entries = lineage(catalog.checkpoints(folder))
        if best and entries and (step := entries[0].manifest.best_step) is not None:
            entries = [entry for entry in entries if entry.manifest.step == step]
            if not entries:
                raise CheckpointError(f"{folder.uri()} lacks the run's best step, {step}. Name a checkpoint.")
        if newest := first_whole(entries, catalog.unreadable, ranks):
            return newest
    raise CheckpointError(f"There is no checkpoint at {store.uri()}.{_hint(store)}")


def first_whole(entries: list[Checkpoint], unreadable: list[str], ranks: Ranks) -> Checkpoint | None:
    """The first entry that verifies, with a warning for each that doesn't. Raises if all are damaged."""
    damages = list(unreadable)
    for entry in entries:
        try:
            entry.verify(ranks)
        except DamagedCheckpoint as damage:
            damages.append(str(damage))
            continue
        for description in damages if ranks.is_first else []:
            warnings.warn(f"Skipping a damaged checkpoint: {description}. Using {entry.uri}.", stacklevel=2)
        return entry
    if damages:
        raise DamagedCheckpoint(
            f"No checkpoint is whole: {'; '.join(damages)}. "
            "Restore one from a copy, or move them away to start from the beginning."
        )
    return None


def _saved_to(run_dir: Store) -> str:
    own, config = run_dir.at(run_dir.uri("checkpoints")), last_config(run_dir.root)
    if config.get("save_folder") and not were_saved_under(scan(own).checkpoints(own), config):
        return save_location(config, run_dir.root)
    return own.uri()


def _hint(store: Store) -> str:
    if (store.root / "config.json").exists():
        return " It looks like a transformers model, which model.pretrained_model_name_or_path loads."
    if store.is_remote or store.root.exists() or not store.root.parent.is_dir():
        return " Name a checkpoint, a save folder or a run folder."
    return nearest_hint(store.root.name, [path.name for path in store.root.parent.iterdir()])
