"""Find the checkpoint that a path or URI means."""

import warnings
from pathlib import Path

from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.storage.catalog import Entry, newest_run, read_manifest, scan
from foundry_ext.checkpoint.storage.manifest import MANIFEST, METADATA, STARTED, STATE, DamagedCheckpoint
from foundry_ext.checkpoint.storage.stores import LocalStore, RemoteStore, Store, open_store
from foundry_ext.errors import CheckpointError, nearest_hint


def locate(location: str, scratch: Path, ranks: Ranks) -> Entry | Store:
    """One of our checkpoints, verified, or else the store whose root is a stock Composer checkpoint.

    `location` may also be a save folder or a run folder, which mean their newest whole checkpoint.
    """
    store = follow_link(open_store(location, scratch), scratch)
    files = set(ranks.on_first(lambda: store.files(0)))
    try:
        if MANIFEST in files:
            entry = Entry(store, "", ranks.on_first(lambda: read_manifest(store, "")))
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

    for folder in (store, open_store(store.uri("checkpoints"), scratch)):
        catalog = ranks.on_first(lambda: scan(folder, 1))  # noqa: B023
        entries = [Entry(folder, name, manifest) for name, manifest in catalog.manifests.items()]
        if newest := first_whole(newest_run(entries), catalog.unreadable, ranks):
            return newest
    raise CheckpointError(f"There is no checkpoint at {store.uri()}.{_hint(store)}")


def first_whole(entries: list[Entry], unreadable: list[str], ranks: Ranks) -> Entry | None:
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


def _hint(store: Store) -> str:
    if not isinstance(store, LocalStore):
        return ""
    if (store.root / "config.json").exists():
        return " It looks like a transformers model, which model.pretrained_model_name_or_path loads."
    if store.root.exists() or not store.root.parent.is_dir():
        return " Name a checkpoint, a save folder or a run folder."
    return nearest_hint(store.root.name, [path.name for path in store.root.parent.iterdir()])
