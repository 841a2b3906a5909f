"""The save folder. Only this code creates, renames and deletes checkpoints.

A save goes to a fresh folder and is committed by its manifest. Nothing is ever written over, and a
checkpoint is deleted only if its manifest shows that it is ours and that a whole one has replaced it.
"""

import contextlib
import itertools
import logging
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from composer.core import Timestamp

from foundry_ext import storage
from foundry_ext.checkpoint.storage.catalog import Catalog, Checkpoint, at_step, expand, join, lineage, scan
from foundry_ext.checkpoint.storage.manifest import MANIFEST, STARTED, Manifest, is_inside, is_our_file
from foundry_ext.checkpoint.storage.stores import Store, sync_folder
from foundry_ext.config import RunConfig
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.storage.buckets import key_of

log = logging.getLogger(__name__)

_ROLLBACK_REACH = 128  # in steps; repeated rollbacks from one spike never go back further
_ARCHIVES = (".tar", ".tgz", ".gz", ".bz2", ".lzma", ".lz4", ".xz", ".zst")


class SaveFolder:
    """What a folder on disk and one in a bucket have in common. A save is first written to `disk`."""

    def __init__(self, store: Store, config: RunConfig, run_dir: Path) -> None:
        self.store = store
        self.disk = store.at(run_dir / "unsent") if store.is_remote else store
        self.run_name = config.run_name or run_dir.name
        self.latest = self._name("save_latest_filename", config.save_latest_filename or "latest")
        self.keep, self.overwrite = config.save_num_checkpoints_to_keep, config.save_overwrite
        self.reach = _ROLLBACK_REACH if config.loss_spikes == "rollback" else 0
        self.accepts_saves = self.keep != 0 or store.is_remote  # `keep` is for the disk
        self.damaged: set[str] = set()  # names that failed verification, and so don't count as kept
        self._filename = config.save_filename or "ep{epoch}-ba{batch}"
        self._depth = self.name_at(Timestamp()).count("/") + 1
        self._catalog: Catalog | None = None
        if self._filename.endswith(_ARCHIVES):
            message = f"save_filename: a checkpoint is a folder, so {self._filename} will not be compressed."
            warnings.warn(message, stacklevel=2)

    def name_at(self, timestamp: Timestamp) -> str:
        return self._name("save_filename", self._filename, timestamp)

    def _name(self, key: str, template: str, timestamp: Timestamp | None = None) -> str:
        name = Path(expand(template, self.run_name, timestamp).lstrip("/")).as_posix()
        if name == "." or not is_inside(name):
            raise ConfigError(f"{key} must name something inside save_folder, but is {name!r}.")
        return name

    def begin(self, name: str) -> str:
        """Make the folder on `disk` in which to write the checkpoint `name`, and return its name."""
        partial = f"{name}.partial-{uuid.uuid4().hex[:8]}"
        (self.disk.root / partial).mkdir(parents=True)
        (self.disk.root / partial / STARTED).touch()
        return partial

    def commit(self, partial: str, manifest: Manifest) -> None:
        self.disk.write(join(partial, MANIFEST), manifest.to_bytes())
        (self.disk.root / partial / STARTED).unlink()

    def catalog(self) -> Catalog:
        """Read once and then kept up to date, so that a save's cost doesn't grow with their number."""
        if self._catalog is None:
            self._catalog = scan(self.store, self._depth)
        return self._catalog


class LocalFolder(SaveFolder):
    """A save is written under a temporary name and then renamed. Older ones are deleted as `keep` says."""

    def begin(self, name: str) -> str:
        for unfinished in list(self.catalog().unfinished):  # saves that were cut short
            self.remove(unfinished)
        return super().begin(name)

    def publish(self, partial: str, manifest: Manifest) -> str:
        """Give a committed checkpoint its name and then, only then, delete those that it supersedes."""
        self.catalog().manifests[partial] = manifest
        name = self._rename(partial, manifest.name)
        self._link_latest(name)
        for old in self._superseded(name, manifest):
            self.remove(old)
        if name != manifest.name and not self._is_taken(manifest.name):
            name = self._rename(name, manifest.name)
            self._link_latest(name)
        return name

    def remove(self, name: str) -> None:
        """Delete what a save wrote, and leave anything else. If cut short, the next save finishes it."""
        folder, catalog = self.store.root / name, self.catalog()
        self.damaged.discard(name)
        catalog.manifests.pop(name, None)
        catalog.unfinished = [other for other in catalog.unfinished if other != name]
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
            if folder.exists():
                log.warning("Could not delete %s: %s", folder, error)
                catalog.unfinished.append(name)
        for part in [Path(name), *Path(name).parents][:-1]:
            _remove_if_empty(self.store.root / part)

    def _rename(self, current: str, wanted: str) -> str:
        name = _free_name(wanted, self._is_taken)
        (self.store.root / current).rename(self.store.root / name)
        sync_folder((self.store.root / name).parent)
        manifests = self.catalog().manifests
        manifests[name] = manifests.pop(current)
        return name

    def _is_taken(self, name: str) -> bool:
        path = self.store.root / name
        is_folder = path.is_dir() and not path.is_symlink()
        return any(path.iterdir()) if is_folder else os.path.lexists(path)  # A kill can leave one empty.

    def _superseded(self, name: str, newest: Manifest) -> list[str]:
        def is_earlier(manifest: Manifest) -> bool:
            return manifest.run_id == newest.run_id and manifest.step <= newest.step

        others = {
            other: manifest
            for other, manifest in list(self.catalog().manifests.items())
            if (manifest.name == newest.name or (self.keep >= 0 and is_earlier(manifest)))
            and other != name
            and _has_original_name(other, manifest)
            and self._is_unchanged(other, manifest)
        }
        replaced = [
            other
            for other, manifest in others.items()
            if manifest.name == newest.name
            and (self.overwrite or (is_earlier(manifest) and manifest.step == newest.step))
        ]
        if self.keep < 0:
            return self._sparing_best(replaced, {**others, name: newest})
        earlier = [
            other for other, manifest in others.items() if is_earlier(manifest) and other not in replaced
        ]
        sound = lineage(
            [Checkpoint(self.store, each, others[each]) for each in earlier if each not in self.damaged]
        )
        kept = sound[: self.keep - 1]
        if self.reach:
            kept += _for_rollback(sound, newest.step - self.reach)
        rotated = sorted(set(earlier) - {entry.name for entry in kept})
        return self._sparing_best(replaced + rotated, {**others, name: newest})

    def _sparing_best(self, superseded: list[str], manifests: dict[str, Manifest]) -> list[str]:
        """The run may go back to any checkpoint that stays, and then needs the best as of that one."""
        entries = [Checkpoint(self.store, name, manifest) for name, manifest in manifests.items()]
        staying = {
            (each.run_id, each.best_step) for name, each in manifests.items() if name not in superseded
        }
        spared = {best.name for run_id, step in staying if (best := at_step(entries, run_id, step))}
        return [name for name in superseded if name not in spared]

    def _is_unchanged(self, name: str, manifest: Manifest) -> bool:
        """Someone may have moved, deleted or replaced a checkpoint while the run went on."""
        if Checkpoint(self.store, name, manifest).is_still_there():
            return True
        del self.catalog().manifests[name]
        return False

    def _link_latest(self, name: str) -> None:
        """The link is for people and scripts; resuming doesn't depend on it."""
        link = self.store.root / self.latest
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
    """A save waits in `unsent/`, each rank's files on its own disk, for its upload. All ranks take part.

    Nothing in the bucket is deleted: in Foundry, `save_num_checkpoints_to_keep` applies to the disk alone.
    """

    def begin(self, name: str) -> str:
        return super().begin(name.replace("/", "-"))

    def send(self, local: str, own_files: Iterable[str], manifest: Manifest, ranks: Ranks) -> str:
        """Upload the save in `local`, remove it, and return its name in the bucket."""

        def reserve_name() -> str:
            files = set(storage.names_starting_with(self.store.uri(), manifest.name))

            def is_taken(name: str) -> bool:
                is_unfinished = join(name, STARTED) in files and join(name, MANIFEST) not in files
                return not is_unfinished and any(f"{file}/".startswith(f"{name}/") for file in files)

            name = _free_name(manifest.name, is_taken)
            self.store.write(join(name, STARTED), b"")
            return name

        def send_own_files() -> None:
            for file in own_files:
                storage.upload(self.disk.root / local / file, self.store.uri(join(name, file)))

        def send_manifest() -> None:
            self.store.write(join(name, MANIFEST), manifest.to_bytes())
            self.catalog().manifests[name] = manifest
            # Composer's form of a link in an object store.
            self.store.write(f"{self.latest}.symlink", key_of(self.store.uri(name)).encode())

        try:
            name = ranks.on_first(reserve_name)
            ranks.each(send_own_files)
            ranks.on_first(send_manifest)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} Step {manifest.step} is kept in {self.disk.uri(local)}, and earlier "
                "checkpoints are unharmed. The same command continues the run."
            ) from error
        self.remove(local)
        return name

    def recover(self, ranks: Ranks) -> None:
        """Finish the uploads that a kill or a failure cut short, and clear every machine's folder."""
        leftovers = [path.name for path in self.disk.root.glob("*.partial-*")]
        found = ranks.gather(ranks.each(lambda: scan(self.disk).manifests))
        waiting = {local: manifest for theirs in found for local, manifest in theirs.items()}
        for local, manifest in sorted(waiting.items(), key=lambda item: item[1].sequence):
            if ranks.on_first(lambda: self._is_overtaken(manifest)):  # noqa: B023
                continue
            held = ranks.gather(ranks.each(Checkpoint(self.disk, local, manifest).whole_files))
            senders = {file: rank for rank, files in enumerate(held) for file in files}
            if lost := sorted(manifest.files.keys() - senders.keys()):
                warnings.warn(
                    f"Step {manifest.step} was never uploaded, and no machine has {lost[0]} whole in "
                    f"{self.disk.uri(local)}. The run goes on without it.",
                    stacklevel=2,
                )
                # The machine that has it may yet come back.
                leftovers = [name for name in leftovers if name != local]
                continue
            log.info("Uploading step %d from %s", manifest.step, self.disk.uri(local))
            self.send(local, [file for file, rank in senders.items() if rank == ranks.rank], manifest, ranks)
        for local in leftovers:
            self.remove(local)
        ranks.all_max(0)  # so that none removes what another goes on to write

    def remove(self, local: str) -> None:
        shutil.rmtree(self.disk.root / local, ignore_errors=True)  # Ranks on one disk all do this at once.

    def _is_overtaken(self, manifest: Manifest) -> bool:
        """Runs of other names may share the folder, and their saves don't replace this one."""
        name = manifest.config.get("run_name")
        return any(
            sent.sequence >= manifest.sequence
            and (sent.run_id == manifest.run_id or sent.config.get("run_name") == name)
            for sent in self.catalog().manifests.values()
        )


def _free_name(wanted: str, is_taken: Callable[[str], bool]) -> str:
    copies = (f"{wanted}.saved-{number}" for number in itertools.count(1))
    return next(name for name in itertools.chain([wanted], copies) if not is_taken(name))


def _for_rollback(newest_first: list[Checkpoint], step: int) -> list[Checkpoint]:
    """The last checkpoint up to `step`, or else the oldest, and the one that will take its place."""
    later = sum(entry.manifest.step > step for entry in newest_first)
    anchor = min(later, len(newest_first) - 1)
    return newest_first[max(anchor - 1, 0) : anchor + 1]


def _has_original_name(name: str, manifest: Manifest) -> bool:
    """False for a checkpoint that someone copied or renamed in order to keep it."""
    return name == manifest.name or name.startswith((f"{manifest.name}.saved-", f"{manifest.name}.partial-"))


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
