"""Write a snapshot in the background, on all ranks together, and commit it once it is whole."""

import contextlib
import errno
import json
import logging
import shutil
import threading
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from functools import reduce

from foundry_ext.checkpoint.save.snapshot import Snapshot
from foundry_ext.checkpoint.save.writer import tensor_index, write_shards
from foundry_ext.checkpoint.state_tree import merge, tensor_key
from foundry_ext.checkpoint.storage.catalog import join
from foundry_ext.checkpoint.storage.folder import LocalFolder, RemoteFolder
from foundry_ext.checkpoint.storage.manifest import ASSETS, METADATA, STATE, FileRecord, Manifest
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError, TrainingError
from foundry_ext.parallel.ranks import Ranks

log = logging.getLogger(__name__)

_MOST_UNSENT = 4  # Beyond this many saves that wait for their upload, training waits too.


class BackgroundSaver:
    """Writes each save to a disk, in a thread. One for a bucket is then uploaded in its turn."""

    def __init__(self, folder: LocalFolder | RemoteFolder) -> None:
        self._folder = folder
        # One save may be written while another is uploaded.
        self._writing, self._uploading = Ranks(), Ranks(alone=not folder.store.is_remote)
        self._saves: list[Future[None]] = []  # oldest first
        self._written = threading.Event()
        self._written.set()
        self._size = 0  # of the last save, over all ranks; known to the first
        self.last_uri: str | None = None

    @property
    def has_failed(self) -> bool:
        return any(save.done() and save.exception() is not None for save in self._saves)

    def start(self, snapshot: Snapshot, manifest: Manifest) -> None:
        """The manifest's `files` are filled in as they are written."""
        self._saves = [save for save in self._saves if not save.done() or save.exception()]
        earlier = self._saves[-1] if self._saves else None
        self._written = written = threading.Event()
        outcome: Future[None] = Future()
        self._saves.append(outcome)

        def run() -> None:
            try:
                self._save(snapshot, manifest, written, earlier)
                outcome.set_result(None)
            except BaseException as failure:
                outcome.set_exception(failure)

        # Not an executor's thread, for which Python would wait after a second Ctrl-C.
        threading.Thread(target=run, name="checkpoint", daemon=True).start()

    def wait_until_written(self) -> None:
        """Return once the last snapshot's memory is free. Its upload may still be under way."""
        self._written.wait()

    def wait_for_room(self) -> None:
        """Return once another save can join those that wait for their upload."""
        self.wait_until_written()
        waiting = [save for save in self._saves if not save.done()]
        if not self._folder.store.is_remote or not waiting:
            return
        # Room for two, so that a stop can still be saved.
        if shutil.disk_usage(self._folder.disk.root).free < 2 * self._size:
            futures.wait(waiting)
        elif len(waiting) >= _MOST_UNSENT:
            futures.wait(waiting[:1])

    def wait(self) -> None:
        """Return once the saves in progress are whole, or raise the first one's error."""
        futures.wait(self._saves)
        saves, self._saves = self._saves, []
        for save in saves:
            save.result()

    def _save(
        self, snapshot: Snapshot, manifest: Manifest, written: threading.Event, earlier: Future[None] | None
    ) -> None:
        folder, ranks = self._folder, self._writing
        try:
            ranks.each(lambda: _check_finite(snapshot, manifest.step))
            name, own_files = self._write(snapshot, manifest)
            if isinstance(folder, LocalFolder):
                publish = _explain_disk_errors(folder.disk, manifest.step)(folder.publish)
                name = ranks.on_first(lambda: publish(name, manifest))
            self._size = sum(record.size for record in manifest.files.values())
        finally:
            written.set()
        if isinstance(folder, RemoteFolder):
            if earlier is not None:
                earlier.result()  # If that failed, this save stays in unsent/ too.
            name = folder.send(name, own_files, manifest, self._uploading)
        self.last_uri = folder.store.uri(name)
        log.info("Saved step %d as %s", manifest.step, self.last_uri)

    def _write(self, snapshot: Snapshot, manifest: Manifest) -> tuple[str, list[str]]:
        """Returns the committed folder's temporary name, and the files that this rank wrote."""
        folder, ranks = self._folder, self._writing
        explained = _explain_disk_errors(folder.disk, manifest.step)
        name = ranks.on_first(explained(lambda: folder.begin(manifest.name)))

        def write_shared_files() -> None:
            records, entries, trees = zip(*parts, strict=True)
            contents = {join(ASSETS, file): content for file, content in snapshot.assets.items()}
            contents[METADATA] = tensor_index(entry for theirs in entries for entry in theirs)
            contents[STATE] = json.dumps(reduce(merge, trees)).encode()
            for file, content in contents.items():
                folder.disk.write(join(name, file), content)
                own_files[file] = FileRecord.of_bytes(content)
            for theirs in (own_files, *records):
                manifest.files.update(theirs)
            folder.commit(name, manifest)

        try:
            own_files, own_entries = ranks.each(
                explained(lambda: write_shards(folder.disk.root / name, ranks.rank, snapshot.shards))
            )
            parts = ranks.gather_on_first((own_files, own_entries, snapshot.tree))
            ranks.on_first(explained(write_shared_files))
        except CheckpointError:
            if ranks.is_first or folder.store.is_remote:  # where each host has its own part
                folder.remove(name)
            raise
        return name, list(own_files)


def _check_finite(snapshot: Snapshot, step: int) -> None:
    """The step refuses non-finite gradients, but an update can still overflow."""
    for path, _, _, data, _ in snapshot.must_be_finite:
        if data.is_floating_point() and data.numel() and not all(end.isfinite() for end in data.aminmax()):
            raise TrainingError(
                f"After step {step}, {tensor_key(path)} is not finite, so that step was not saved. "
                "Earlier checkpoints are unharmed. Try a lower learning rate."
            )


@contextlib.contextmanager
def _explain_disk_errors(store: Store, step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space, or lower save_num_checkpoints_to_keep"
        else:
            remedy = "Make sure that the folder can be written to"
        raise CheckpointError(
            f"Could not save step {step} in {store.uri()}: {error.strerror or error}. Earlier "
            f"checkpoints are unharmed. {remedy}; the same command then continues from the last one."
        ) from error
