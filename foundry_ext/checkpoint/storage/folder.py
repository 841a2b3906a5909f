"""The only code that creates, renames and deletes checkpoints. It runs on the first rank.

A save goes to a fresh folder and counts once its manifest is there. Nothing is ever written over, and a
checkpoint is deleted only if its manifest shows that it is ours and that a whole one has replaced it.
"""

import contextlib
import dataclasses
import logging
import os
import uuid
from pathlib import Path

from foundry_ext.checkpoint.storage.catalog import Catalog, Entry, join, scan
from foundry_ext.checkpoint.storage.manifest import MANIFEST, STARTED, Manifest, is_our_file
from foundry_ext.checkpoint.storage.stores import LocalStore, RemoteStore, Store, sync_folder

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Retention:
    keep: int = -1
    overwrite: bool = False


class SaveFolder:
    """`depth` is how many folders down its checkpoints are: more than 1 if their names have slashes."""

    def __init__(self, store: Store, depth: int = 1) -> None:
        self.store = store
        self._depth = depth
        self._known: dict[str, Manifest] = {}
        self.damaged: set[str] = set()  # names that failed verification, and so don't count as kept

    def catalog(self) -> Catalog:
        catalog = scan(self.store, self._depth, self._known)
        if isinstance(self.store, RemoteStore):  # where ours never change, and each costs a request
            self._known = catalog.manifests
        return catalog

    def entries(self, catalog: Catalog) -> list[Entry]:
        return [Entry(self.store, name, manifest) for name, manifest in catalog.manifests.items()]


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

    def publish(self, partial: str, manifest: Manifest, retention: Retention, latest: str) -> str:
        """Give a committed checkpoint its name and then, only then, delete those that it supersedes."""
        name = self._rename(partial, manifest.name)
        self._point(latest, name)
        for old in self._superseded(name, manifest, retention):
            self.remove(old)
        if name != manifest.name and not os.path.lexists(self.store.root / manifest.name):
            name = self._rename(name, manifest.name)
            self._point(latest, name)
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
        name = free_name(wanted, self.catalog().taken | self._links(wanted))
        (self.store.root / current).rename(self.store.root / name)
        sync_folder((self.store.root / name).parent)
        return name

    def _links(self, name: str) -> set[str]:
        """Links to folders beside `name`, which a listing of files leaves out."""
        siblings = (self.store.root / name).parent.iterdir()
        return {path.relative_to(self.store.root).as_posix() for path in siblings if path.is_symlink()}

    def _superseded(self, name: str, newest: Manifest, retention: Retention) -> list[str]:
        others = {
            other: manifest
            for other, manifest in self.catalog().manifests.items()
            if other != name and _bears_its_own_name(other, manifest)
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
            and (retention.overwrite or (other in earlier and manifest.step == newest.step))
        ]
        if retention.keep < 0:
            return replaced
        sound = [other for other in earlier if other not in replaced and other not in self.damaged]
        kept = sound[::-1][: retention.keep - 1]
        return replaced + [other for other in earlier if other not in kept and other not in replaced]

    def _point(self, latest: str, name: str) -> None:
        """The link is for people and scripts; resuming doesn't depend on it."""
        link = self.store.root / latest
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

    def begin(self, name: str) -> str:
        catalog = self.catalog()
        name = free_name(name, catalog.taken - set(catalog.unfinished))
        self.store.write(join(name, STARTED), b"")
        return name

    def commit(self, name: str, manifest: Manifest, latest: str) -> None:
        self.store.write(join(name, MANIFEST), manifest.to_bytes())
        self.store.write(f"{latest}.symlink", self.store.key(name).encode())  # as Composer spells a link


def free_name(wanted: str, taken: set[str]) -> str:
    name, copies = wanted, 0
    while name in taken:
        copies += 1
        name = f"{wanted}.saved-{copies}"
    return name


def _bears_its_own_name(name: str, manifest: Manifest) -> bool:
    """False for a checkpoint that someone copied or renamed in order to keep it."""
    return name == manifest.name or name.startswith((f"{manifest.name}.saved-", f"{manifest.name}.partial-"))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
