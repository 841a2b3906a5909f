"""What a save folder holds, which checkpoint a path or URI means, and whether it is whole."""

import contextlib
import os
import re
import warnings
import weakref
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
from foundry_ext.checkpoint.storage.stores import LocalStore, RemoteStore, Store, open_store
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
            # A rank takes the files of its own number, as it will need those on the same layout.
            for file in (name for name in self.manifest.files if _writer(name) % ranks.size == ranks.rank):
                with self.open(file) as stream:
                    found, saved = FileRecord.of_stream(stream), self.manifest.files[file]
                if found.size != saved.size:
                    raise DamagedCheckpoint(
                        f"{self.uri}/{file} has {found.size} bytes where {saved.size} were saved"
                    )
                if found != saved:
                    raise DamagedCheckpoint(f"{self.uri}/{file} was altered after it was saved")

        try:
            if isinstance(self.store, LocalStore):
                ranks.each(hold_files)
            ranks.each(check_own_share)
        except DamagedCheckpoint:
            if not ranks.on_first(self.is_still_there):
                raise _Superseded(f"{self.uri} was deleted while it was being opened.") from None
            raise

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


def newest_run(entries: list[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints of the run that saved last, highest step first, without those that a rollback undid."""
    if not entries:
        return []
    run_id = max(entries, key=lambda entry: entry.manifest.sequence).manifest.run_id
    own = [entry for entry in entries if entry.manifest.run_id == run_id]
    return lineage(own)


def lineage(entries: list[Checkpoint]) -> list[Checkpoint]:
    """One run's checkpoints, newest first. A later save of an earlier step has abandoned those after it."""
    kept: list[Checkpoint] = []
    for entry in sorted(entries, key=lambda each: (each.manifest.sequence, each.manifest.step), reverse=True):
        if not kept or entry.manifest.step <= kept[-1].manifest.step:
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


def save_location(save_folder: str | None, run_name: str, run_dir: Path) -> str:
    return expand(save_folder, run_name) if save_folder else str(run_dir / "checkpoints")


def last_save_location(run_dir: Path) -> str:
    config = last_config(run_dir)
    return save_location(config.get("save_folder"), config.get("run_name", ""), run_dir)


def join(folder: str, file: str) -> str:
    return f"{folder}/{file}" if folder else file


def were_saved_under(entries: list[Checkpoint], config: dict[str, Any]) -> bool:
    """Whether these are in the config's save folder or, as in a run folder that was copied, a copy of it."""
    newest = newest_run(entries)[:1]
    return any(entry.manifest.config.get("save_folder") == config.get("save_folder") for entry in newest)


def locate(location: str, scratch: Path, ranks: Ranks, best: bool = False) -> Checkpoint | Store:
    """One of our checkpoints, verified, or else the store whose root is a checkpoint of Composer's.

    `location` may also be a save folder or a run folder, which mean their newest whole checkpoint or, with
    `best`, the one that `keep_best` chose. Its run may be saving and deleting checkpoints meanwhile.
    """
    for _ in range(_TRIES):
        with contextlib.suppress(_Superseded):
            return _locate(location, scratch, ranks, best)
    return _locate(location, scratch, ranks, best)


def _locate(location: str, scratch: Path, ranks: Ranks, best: bool) -> Checkpoint | Store:
    store = follow_link(open_store(location, scratch), scratch)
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
    if METADATA in files or ranks.on_first(lambda: is_file(store)):
        return store

    places = [store.uri(), store.uri("checkpoints")]
    if isinstance(store, LocalStore):
        places.insert(1, ranks.on_first(lambda: _saved_to(store.root)))
    for folder in (open_store(place, scratch) for place in dict.fromkeys(places)):
        catalog = ranks.on_first(partial(scan, folder))
        if not catalog.manifests:  # One listing can miss both a new checkpoint and the one that it replaces.
            catalog = ranks.on_first(partial(scan, folder))
        entries = newest_run(catalog.checkpoints(folder))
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


def follow_link(store: Store, scratch: Path) -> Store:
    """In an object store, Composer's link `latest` is a file `latest.symlink` that holds a key."""
    if not isinstance(store, RemoteStore):
        return store
    link = store.uri().removesuffix(".symlink") + ".symlink"
    try:
        key = RemoteStore(link, scratch).read("").decode().strip()
    except FileNotFoundError:
        return store
    return RemoteStore(store.uri().removesuffix(store.key("")) + key, scratch)


def is_file(store: Store) -> bool:
    try:
        return bool(isinstance(store, LocalStore) or store.key("")) and store.fetch("").is_file()
    except FileNotFoundError:
        return False


def _saved_to(run_dir: Path) -> str:
    own, config = LocalStore(run_dir / "checkpoints"), last_config(run_dir)
    if not config.get("save_folder") or were_saved_under(scan(own).checkpoints(own), config):
        return own.uri()
    return last_save_location(run_dir)


def _writer(file: str) -> int:
    """The rank that wrote a file."""
    shards = re.fullmatch(r"__(\d+)_\d+\.distcp", file)
    return int(shards[1]) if shards else 0


def _hint(store: Store) -> str:
    if not isinstance(store, LocalStore):
        return ""
    if (store.root / "config.json").exists():
        return " It looks like a transformers model, which model.pretrained_model_name_or_path loads."
    if store.root.exists() or not store.root.parent.is_dir():
        return " Name a checkpoint, a save folder or a run folder."
    return nearest_hint(store.root.name, [path.name for path in store.root.parent.iterdir()])
