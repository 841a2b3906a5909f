"""The save folder. Only this code creates, renames and deletes checkpoints, and on the first rank.

A save goes to a fresh folder and is committed by its manifest. Nothing is ever written over, and a
checkpoint is deleted only if its manifest shows that it is ours and that a whole one has replaced it.
"""

import contextlib
import dataclasses
import logging
import os
import uuid
import warnings
from pathlib import Path

from composer.core import Timestamp
from composer.utils import format_name_with_dist, format_name_with_dist_and_time, partial_format

from foundry_ext.checkpoint.storage.catalog import Catalog, join, scan
from foundry_ext.checkpoint.storage.manifest import MANIFEST, STARTED, Manifest, is_inside, is_our_file
from foundry_ext.checkpoint.storage.stores import LocalStore, RemoteStore, Store, is_remote, sync_folder
from foundry_ext.config import RunConfig
from foundry_ext.errors import ConfigError

log = logging.getLogger(__name__)

_ARCHIVES = (".tar", ".tgz", ".gz", ".bz2", ".lzma", ".lz4", ".xz", ".zst")


@dataclasses.dataclass(frozen=True)
class FolderSettings:
    """How a folder's checkpoints are named, and how many stay."""

    run_name: str = ""
    filename: str = "ep{epoch}-ba{batch}"
    latest: str = "latest"
    keep: int = -1
    overwrite: bool = False


class SaveFolder:
    def __init__(self, store: Store, settings: FolderSettings) -> None:
        self.store = store
        self.settings = settings
        self.accepts_saves = settings.keep != 0 or isinstance(store, RemoteStore)  # `keep` is for the disk
        self.damaged: set[str] = set()  # names that failed verification, and so don't count as kept
        self._known: dict[str, Manifest] = {}

    def name_at(self, timestamp: Timestamp) -> str:
        return format_name_with_dist_and_time(self.settings.filename, self.settings.run_name, timestamp)

    def catalog(self) -> Catalog:
        catalog = scan(self.store, self.settings.filename.count("/") + 1, self._known)
        if isinstance(self.store, RemoteStore):  # Its manifests never change, and each costs a request.
            self._known = catalog.manifests
        return catalog


class LocalFolder(SaveFolder):
    store: LocalStore

    def begin(self, name: str) -> str:
        """Clear away saves that were cut short, and make the folder in which to write `name`."""
        for unfinished in self.catalog().unfinished:
            self.remove(unfinished)
        partial = f"{name}.partial-{uuid.uuid4().hex[:8]}"
        (self.store.root / partial).mkdir(parents=True)
        (self.store.root / partial / STARTED).touch()
        return partial

    def commit(self, partial: str, manifest: Manifest) -> None:
        self.store.write(join(partial, MANIFEST), manifest.to_bytes())
        (self.store.root / partial / STARTED).unlink()

    def publish(self, partial: str, manifest: Manifest) -> str:
        """Give a committed checkpoint its name and then, only then, delete those that it supersedes."""
        name = self._rename(partial, manifest.name)
        self._link_latest(name)
        for old in self._superseded(name, manifest):
            self.remove(old)
        if name != manifest.name and not os.path.lexists(self.store.root / manifest.name):
            name = self._rename(name, manifest.name)
            self._link_latest(name)
        return name

    def remove(self, name: str) -> None:
        """Delete what a save wrote, and leave anything else. If cut short, the next save finishes it."""
        folder = self.store.root / name
        self.damaged.discard(name)
        try:
            (folder / STARTED).touch()
            (folder / MANIFEST).unlink(missing_ok=True)
            for path in sorted(folder.rglob("*"), reverse=True):
                file = path.relative_to(folder).as_posix()
                if path.is_dir():
                    _remove_if_empty(path)
                elif is_our_file(file) and file != STARTED:
                    path.unlink()
            (folder / STARTED).unlink()
        except OSError as error:
            log.warning("Could not delete %s: %s", folder, error)
        for part in [Path(name), *Path(name).parents][:-1]:
            _remove_if_empty(self.store.root / part)

    def _rename(self, current: str, wanted: str) -> str:
        name = _free_name(wanted, self.catalog().taken | self._links(wanted))
        (self.store.root / current).rename(self.store.root / name)
        sync_folder((self.store.root / name).parent)
        return name

    def _links(self, name: str) -> set[str]:
        """Links to folders beside `name`, which a listing of files leaves out."""
        siblings = (self.store.root / name).parent.iterdir()
        return {path.relative_to(self.store.root).as_posix() for path in siblings if path.is_symlink()}

    def _superseded(self, name: str, newest: Manifest) -> list[str]:
        others = {
            other: manifest
            for other, manifest in self.catalog().manifests.items()
            if other != name and _has_original_name(other, manifest)
        }
        earlier = [
            other
            for other, manifest in sorted(others.items(), key=lambda item: (item[1].step, item[1].sequence))
            if manifest.run_id == newest.run_id and manifest.step <= newest.step
        ]
        replaced = [
            other
            for other, manifest in others.items()
            if manifest.name == newest.name
            and (self.settings.overwrite or (other in earlier and manifest.step == newest.step))
        ]
        if self.settings.keep < 0:
            return replaced
        sound = [other for other in earlier if other not in replaced and other not in self.damaged]
        kept = sound[::-1][: self.settings.keep - 1]
        return replaced + [other for other in earlier if other not in kept and other not in replaced]

    def _link_latest(self, name: str) -> None:
        """The link is for people and scripts; resuming doesn't depend on it."""
        link = self.store.root / self.settings.latest
        try:
            if os.path.lexists(link) and not link.is_symlink():
                raise FileExistsError("something other than a link has that name")
            link.parent.mkdir(parents=True, exist_ok=True)
            fresh = link.with_name(f".{link.name}.tmp")
            fresh.unlink(missing_ok=True)
            fresh.symlink_to(os.path.relpath(self.store.root / name, link.parent))
            fresh.replace(link)
        except OSError as error:
            log.warning("Could not point %s to the newest checkpoint: %s", link, error)


class RemoteFolder(SaveFolder):
    """Deletes nothing: in Foundry, `save_num_checkpoints_to_keep` applies to the local disk alone."""

    store: RemoteStore

    def __init__(self, store: RemoteStore, settings: FolderSettings, unsent: Path) -> None:
        super().__init__(store, settings)
        self.unsent = LocalFolder(LocalStore(unsent), FolderSettings())  # holds a save until it is uploaded

    def begin(self, name: str) -> str:
        catalog = self.catalog()
        name = _free_name(name, catalog.taken - set(catalog.unfinished))
        self.store.write(join(name, STARTED), b"")
        return name

    def commit(self, name: str, manifest: Manifest) -> None:
        self.store.write(join(name, MANIFEST), manifest.to_bytes())
        # Composer's form of a link in an object store.
        self.store.write(f"{self.settings.latest}.symlink", self.store.key(name).encode())


def open_save_folder(config: RunConfig, run_dir: Path, scratch: Path) -> LocalFolder | RemoteFolder:
    run_name = config.run_name or run_dir.name
    settings = FolderSettings(
        run_name,
        _relative_name("save_filename", config.save_filename or FolderSettings.filename, run_name),
        _relative_name("save_latest_filename", config.save_latest_filename or "latest", run_name),
        config.save_num_checkpoints_to_keep,
        config.save_overwrite,
    )
    if (name := settings.filename).endswith(_ARCHIVES):
        warnings.warn(
            f"save_filename: a checkpoint is a folder, so {name} will not be compressed.", stacklevel=2
        )
    location = expand(config.save_folder, run_name) if config.save_folder else str(run_dir / "checkpoints")
    if is_remote(location):
        return RemoteFolder(RemoteStore(location, scratch), settings, run_dir / "unsent")
    return LocalFolder(LocalStore(Path(location).expanduser()), settings)


def expand(text: str, run_name: str) -> str:
    """Fill in Composer's placeholders. All ranks share one checkpoint, so it is named as on the first."""
    return format_name_with_dist(partial_format(text, rank=0, local_rank=0, node_rank=0), run_name)


def _relative_name(key: str, name: str, run_name: str) -> str:
    name = Path(expand(name, run_name).lstrip("/")).as_posix()
    if name == "." or not is_inside(name):
        raise ConfigError(f"{key} must name something inside save_folder, but is {name!r}.")
    return name


def _free_name(wanted: str, taken: set[str]) -> str:
    name, copies = wanted, 0
    while name in taken:
        copies += 1
        name = f"{wanted}.saved-{copies}"
    return name


def _has_original_name(name: str, manifest: Manifest) -> bool:
    """False for a checkpoint that someone copied or renamed in order to keep it."""
    return name == manifest.name or name.startswith((f"{manifest.name}.saved-", f"{manifest.name}.partial-"))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
