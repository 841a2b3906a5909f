"""Write a snapshot in the background, on all ranks together, and commit it once it is whole."""

import contextlib
import errno
import json
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial, reduce

from foundry_ext.checkpoint.save.snapshot import Snapshot
from foundry_ext.checkpoint.save.writer import tensor_index, write_shards
from foundry_ext.checkpoint.state_tree import merge, tensor_key
from foundry_ext.checkpoint.storage.catalog import join
from foundry_ext.checkpoint.storage.folder import LocalFolder, RemoteFolder, commit_partial, start_partial
from foundry_ext.checkpoint.storage.manifest import ASSETS, METADATA, STATE, FileRecord, Manifest
from foundry_ext.checkpoint.storage.stores import LocalStore
from foundry_ext.checkpoint.storage.unsent import Unsent
from foundry_ext.errors import CheckpointError, TrainingError
from foundry_ext.parallel.ranks import Ranks

log = logging.getLogger(__name__)


class BackgroundSaver:
    """A save is first written to a disk. With `unsent`, it goes there and is then uploaded."""

    def __init__(self, folder: LocalFolder | RemoteFolder, unsent: Unsent | None = None) -> None:
        self._folder, self._unsent = folder, unsent
        # One save may be written while the one before it is uploaded.
        self._writing, self._uploading = Ranks(), Ranks(alone=unsent is None)
        self._thread: threading.Thread | None = None
        self._written = threading.Event()
        self._written.set()
        self.failure: BaseException | None = None
        self.last_uri: str | None = None

    def start(self, snapshot: Snapshot, manifest: Manifest) -> None:
        """The manifest's `files` are filled in as they are written."""
        self._written = threading.Event()
        arguments = (snapshot, manifest, self._written, self._thread)
        self._thread = threading.Thread(None, self._run, "checkpoint", arguments, daemon=True)
        self._thread.start()

    def wait_until_written(self) -> None:
        """Return once the last snapshot's memory is free. Its upload may still be under way."""
        self._written.wait()

    def wait(self) -> None:
        """Return once the saves in progress are whole, or raise their error."""
        if self._thread is not None:
            self._thread.join()
        failure, self.failure, self._thread = self.failure, None, None
        if failure is not None:
            raise failure

    def _run(
        self,
        snapshot: Snapshot,
        manifest: Manifest,
        written: threading.Event,
        earlier: threading.Thread | None,
    ) -> None:
        folder, unsent = self._folder, self._unsent
        try:
            try:
                self._writing.each(lambda: _check_finite(snapshot, manifest.step))
                if unsent is None:
                    assert isinstance(folder, LocalFolder)
                    name = self._save_locally(snapshot, manifest, folder)
                else:
                    begin = partial(start_partial, unsent.store, manifest.name.replace("/", "-"))
                    local, own_files = self._write(snapshot, manifest, unsent.store, begin, unsent.remove)
            finally:
                written.set()
                if earlier is not None:
                    earlier.join()
            if unsent is not None:
                name = unsent.send(local, own_files, manifest, self._uploading)
            self.last_uri = folder.store.uri(name)
            log.info("Saved step %d as %s", manifest.step, self.last_uri)
        except BaseException as failure:
            self.failure = failure

    def _save_locally(self, snapshot: Snapshot, manifest: Manifest, folder: LocalFolder) -> str:
        remove = folder.remove if self._writing.is_first else lambda name: None
        name, _ = self._write(snapshot, manifest, folder.store, partial(folder.begin, manifest.name), remove)
        publish = _explain_disk_errors(folder.store, manifest.step)(folder.publish)
        return self._writing.on_first(lambda: publish(name, manifest))

    def _write(
        self,
        snapshot: Snapshot,
        manifest: Manifest,
        store: LocalStore,
        begin: Callable[[], str],
        remove: Callable[[str], None],
    ) -> tuple[str, list[str]]:
        """Returns the committed folder's temporary name, and the files that this rank wrote."""
        ranks, explained = self._writing, _explain_disk_errors(store, manifest.step)
        name = ranks.on_first(explained(begin))

        def write_shared_files() -> None:
            records, entries, trees = zip(*parts, strict=True)
            contents = {join(ASSETS, file): content for file, content in snapshot.assets.items()}
            contents[METADATA] = tensor_index(entry for theirs in entries for entry in theirs)
            contents[STATE] = json.dumps(reduce(merge, trees)).encode()
            for file, content in contents.items():
                store.write(join(name, file), content)
                own_files[file] = FileRecord.of_bytes(content)
            for theirs in (own_files, *records):
                manifest.files.update(theirs)
            commit_partial(store, name, manifest)

        try:
            own_files, own_entries = ranks.each(
                explained(lambda: write_shards(store.root / name, ranks.rank, snapshot.shards))
            )
            parts = ranks.gather_on_first((own_files, own_entries, snapshot.tree))
            ranks.on_first(explained(write_shared_files))
        except CheckpointError:
            remove(name)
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
def _explain_disk_errors(store: LocalStore, step: int) -> Iterator[None]:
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
