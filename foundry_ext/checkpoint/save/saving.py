"""Write a snapshot in the background, on all ranks together, and make it count once it is whole."""

import errno
import json
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

from foundry_ext.checkpoint.encoding import merge
from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.save.writer import Piece, Receipt, first_non_finite, tensor_index, write_pieces
from foundry_ext.checkpoint.settings import Settings
from foundry_ext.checkpoint.storage.catalog import join
from foundry_ext.checkpoint.storage.folder import LocalFolder, RemoteFolder
from foundry_ext.checkpoint.storage.manifest import ASSETS, METADATA, STATE, FileRecord, Manifest
from foundry_ext.errors import CheckpointError, TrainingError

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """One rank's copy of everything to be saved."""

    manifest: Manifest  # its `files` are filled in when they have been written
    tree: dict[str, Any]
    pieces: list[Piece]
    learned: list[Piece]  # those of them that must be finite
    assets: dict[str, bytes]


class BackgroundSaver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ranks = Ranks()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self.last_uri: str | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, snapshot: Snapshot) -> None:
        self._thread = threading.Thread(target=self._run, args=(snapshot,), name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Return once the save in progress is whole, or raise its error."""
        if self._thread is not None:
            self._thread.join()
        failure, self._failure, self._thread = self._failure, None, None
        if failure is not None:
            raise failure

    def _run(self, snapshot: Snapshot) -> None:
        try:
            self._ranks.each(lambda: _check_finite(snapshot))
            folder = self._settings.folder
            if isinstance(folder, LocalFolder):
                self.last_uri = self._save(snapshot, folder)
            else:
                self.last_uri = self._upload(snapshot, folder)
            log.info("Saved step %d as %s", snapshot.manifest.step, self.last_uri)
        except BaseException as failure:
            self._failure = failure

    def _save(self, snapshot: Snapshot, folder: LocalFolder) -> str:
        settings = self._settings
        partial, manifest, _ = self._write(snapshot, folder, snapshot.manifest.name)
        name = self._on_first(
            folder, snapshot, lambda: folder.publish(partial, manifest, settings.retention, settings.latest)
        )
        return folder.store.uri(name)

    def _upload(self, snapshot: Snapshot, folder: RemoteFolder) -> str:
        unsent, ranks = self._settings.unsent, self._ranks
        local, manifest, own_files = self._write(snapshot, unsent, snapshot.manifest.name.replace("/", "-"))

        def send_own_files(name: str) -> None:
            for file in own_files:
                folder.store.upload(join(name, file), unsent.store.root / local / file)

        def finish(name: str) -> None:
            folder.commit(name, manifest, self._settings.latest)
            for other, old in unsent.catalog().manifests.items():
                if old.run_id == manifest.run_id and old.step <= manifest.step:
                    unsent.remove(other)

        try:
            name = ranks.on_first(lambda: folder.begin(snapshot.manifest.name))
            ranks.each(lambda: send_own_files(name))
            ranks.on_first(lambda: finish(name))
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} Step {snapshot.manifest.step} is kept in {unsent.store.uri(local)}, and earlier "
                "checkpoints are unharmed. The same command continues the run."
            ) from error
        for file in own_files:  # on other machines than the first rank's
            (unsent.store.root / local / file).unlink(missing_ok=True)
        return folder.store.uri(name)

    def _write(self, snapshot: Snapshot, folder: LocalFolder, name: str) -> tuple[str, Manifest, list[str]]:
        """Returns the committed folder, its manifest (whole on the first rank), and this rank's files."""
        ranks = self._ranks
        partial = self._on_first(folder, snapshot, lambda: folder.begin(name))
        receipts: list[Receipt] = []
        shared: dict[str, FileRecord] = {}

        def write_own() -> None:
            receipts.append(write_pieces(folder.store.root / partial, snapshot.pieces, ranks.rank))

        def write_shared(parts: list[tuple[Receipt, dict[str, Any]]]) -> None:
            contents = {join(ASSETS, file): content for file, content in snapshot.assets.items()}
            contents[METADATA] = tensor_index([receipt for receipt, _ in parts])
            contents[STATE] = json.dumps(reduce(merge, (tree for _, tree in parts))).encode()
            for file, content in contents.items():
                folder.store.write(join(partial, file), content)
                shared[file] = FileRecord.of_bytes(content)
            snapshot.manifest.files.update(shared)
            for receipt, _ in parts:
                snapshot.manifest.files.update(receipt.files)
            folder.commit(partial, snapshot.manifest)

        try:
            ranks.each(lambda: _explaining_disk_errors(folder, snapshot, write_own))
            parts = ranks.gather_on_first((receipts[0], snapshot.tree))
            self._on_first(folder, snapshot, lambda: write_shared(parts))
        except CheckpointError:
            if ranks.is_first:
                folder.remove(partial)
            raise
        return partial, snapshot.manifest, [*receipts[0].files, *shared]

    def _on_first(self, folder: LocalFolder, snapshot: Snapshot, action: Callable[[], T]) -> T:
        return self._ranks.on_first(lambda: _explaining_disk_errors(folder, snapshot, action))


def _check_finite(snapshot: Snapshot) -> None:
    """The step refuses non-finite gradients, but an update can still overflow."""
    if key := first_non_finite(snapshot.learned):
        raise TrainingError(
            f"After step {snapshot.manifest.step}, {key} is not finite, so that step was not saved. "
            "Earlier checkpoints are unharmed. Try a lower learning rate."
        )


def _explaining_disk_errors(folder: LocalFolder, snapshot: Snapshot, action: Callable[[], T]) -> T:
    try:
        return action()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space, or lower save_num_checkpoints_to_keep"
        else:
            remedy = "Make sure that the folder can be written to"
        raise CheckpointError(
            f"Could not save step {snapshot.manifest.step} in {folder.store.uri()}: "
            f"{error.strerror or error}. Earlier checkpoints are unharmed. "
            f"{remedy}; the same command then continues from the last one."
        ) from error
