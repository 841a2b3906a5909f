"""Write a snapshot in the background, on all ranks together, and commit it once it is whole."""

import contextlib
import errno
import json
import logging
import threading
from collections.abc import Iterator
from functools import reduce

from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.save.snapshot import Snapshot
from foundry_ext.checkpoint.save.writer import tensor_index, write_shards
from foundry_ext.checkpoint.state_tree import merge, tensor_key
from foundry_ext.checkpoint.storage.catalog import join
from foundry_ext.checkpoint.storage.folder import LocalFolder, RemoteFolder
from foundry_ext.checkpoint.storage.manifest import ASSETS, METADATA, STATE, FileRecord, Manifest
from foundry_ext.errors import CheckpointError, TrainingError

log = logging.getLogger(__name__)


class BackgroundSaver:
    def __init__(self, folder: LocalFolder | RemoteFolder) -> None:
        self._folder = folder
        self._ranks = Ranks()
        self._thread: threading.Thread | None = None
        self.failure: BaseException | None = None
        self.last_uri: str | None = None

    def start(self, snapshot: Snapshot, manifest: Manifest) -> None:
        """The manifest's `files` are filled in as they are written."""
        self._thread = threading.Thread(None, self._run, "checkpoint", (snapshot, manifest), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Return once the save in progress is whole, or raise its error."""
        if self._thread is not None:
            self._thread.join()
        failure, self.failure, self._thread = self.failure, None, None
        if failure is not None:
            raise failure

    def _run(self, snapshot: Snapshot, manifest: Manifest) -> None:
        folder = self._folder
        try:
            self._ranks.each(lambda: _check_finite(snapshot, manifest.step))
            if isinstance(folder, RemoteFolder):
                name = self._upload(snapshot, manifest, folder)
            else:
                partial, _ = self._write(snapshot, manifest, folder, manifest.name)
                publish = _explain_disk_errors(folder, manifest.step)(folder.publish)
                name = self._ranks.on_first(lambda: publish(partial, manifest))
            self.last_uri = folder.store.uri(name)
            log.info("Saved step %d as %s", manifest.step, self.last_uri)
        except BaseException as failure:
            self.failure = failure

    def _upload(self, snapshot: Snapshot, manifest: Manifest, folder: RemoteFolder) -> str:
        unsent, ranks = folder.unsent, self._ranks
        local, own_files = self._write(snapshot, manifest, unsent, manifest.name.replace("/", "-"))

        def send_own_files() -> None:
            for file in own_files:
                folder.store.upload(join(name, file), unsent.store.root / local / file)

        def finish() -> None:
            folder.commit(name, manifest)
            for other, old in unsent.catalog().manifests.items():
                if old.run_id == manifest.run_id and old.step <= manifest.step:
                    unsent.remove(other)

        try:
            name = ranks.on_first(lambda: folder.begin(manifest.name))
            ranks.each(send_own_files)
            ranks.on_first(finish)
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} Step {manifest.step} is kept in {unsent.store.uri(local)}, and earlier "
                "checkpoints are unharmed. The same command continues the run."
            ) from error
        for file in own_files:  # The first rank can't remove those on other machines.
            (unsent.store.root / local / file).unlink(missing_ok=True)
        return name

    def _write(
        self, snapshot: Snapshot, manifest: Manifest, folder: LocalFolder, name: str
    ) -> tuple[str, list[str]]:
        """Returns the committed folder's temporary name, and the files that this rank wrote."""
        ranks, explained = self._ranks, _explain_disk_errors(folder, manifest.step)
        partial = ranks.on_first(explained(lambda: folder.begin(name)))
        shard_file = folder.store.root / partial / f"__{ranks.rank}_0.distcp"
        own_files = [shard_file.name]

        def write_shared_files() -> None:
            files, records, entries, trees = zip(*parts, strict=True)
            contents = {join(ASSETS, file): content for file, content in snapshot.assets.items()}
            contents[METADATA] = tensor_index(entry for theirs in entries for entry in theirs)
            contents[STATE] = json.dumps(reduce(merge, trees)).encode()
            for file, content in contents.items():
                folder.store.write(join(partial, file), content)
                manifest.files[file] = FileRecord.of_bytes(content)
            own_files.extend(contents)
            manifest.files.update(zip(files, records, strict=True))
            folder.commit(partial, manifest)

        try:
            written = ranks.each(explained(lambda: write_shards(shard_file, snapshot.shards)))
            parts = ranks.gather_on_first((shard_file.name, *written, snapshot.tree))
            ranks.on_first(explained(write_shared_files))
        except CheckpointError:
            if ranks.is_first:
                folder.remove(partial)
            raise
        return partial, own_files


def _check_finite(snapshot: Snapshot, step: int) -> None:
    """The step refuses non-finite gradients, but an update can still overflow."""
    for path, _, _, data in snapshot.must_be_finite:
        if data.is_floating_point() and data.numel() and not all(end.isfinite() for end in data.aminmax()):
            raise TrainingError(
                f"After step {step}, {tensor_key(path)} is not finite, so that step was not saved. "
                "Earlier checkpoints are unharmed. Try a lower learning rate."
            )


@contextlib.contextmanager
def _explain_disk_errors(folder: LocalFolder, step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space, or lower save_num_checkpoints_to_keep"
        else:
            remedy = "Make sure that the folder can be written to"
        raise CheckpointError(
            f"Could not save step {step} in {folder.store.uri()}: {error.strerror or error}. Earlier "
            f"checkpoints are unharmed. {remedy}; the same command then continues from the last one."
        ) from error
