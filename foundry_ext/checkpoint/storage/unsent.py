"""`unsent/` in the run folder: a save waits there, each rank's files on its own disk, for its upload."""

import contextlib
import logging
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

from foundry_ext import storage
from foundry_ext.checkpoint.storage.catalog import join, scan
from foundry_ext.checkpoint.storage.folder import RemoteFolder
from foundry_ext.checkpoint.storage.manifest import FileRecord, Manifest
from foundry_ext.checkpoint.storage.stores import LocalStore
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.ranks import Ranks

log = logging.getLogger(__name__)


class Unsent:
    """Every rank calls each method, whether or not they share a disk."""

    def __init__(self, root: Path, folder: RemoteFolder) -> None:
        self.store = LocalStore(root)
        self._folder = folder

    def send(self, local: str, own_files: Iterable[str], manifest: Manifest, ranks: Ranks) -> str:
        """Upload the save in `local`, remove it, and return its name in the bucket."""
        folder = self._folder

        def send_own_files() -> None:
            for file in own_files:
                storage.upload(self.store.root / local / file, folder.store.uri(join(name, file)))

        try:
            name = ranks.on_first(lambda: folder.begin(manifest.name))
            ranks.each(send_own_files)
            ranks.on_first(lambda: folder.commit(name, manifest))
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} Step {manifest.step} is kept in {self.store.uri(local)}, and earlier "
                "checkpoints are unharmed. The same command continues the run."
            ) from error
        self.remove(local)
        return name

    def recover(self, ranks: Ranks) -> None:
        """Finish the uploads that a kill or a failure cut short, and clear every machine's folder."""
        leftovers = [path.name for path in self.store.root.glob("*.partial-*")]
        found = ranks.gather(ranks.each(lambda: scan(self.store).manifests))
        waiting = {local: manifest for theirs in found for local, manifest in theirs.items()}
        for local, manifest in sorted(waiting.items(), key=lambda item: item[1].sequence):
            if ranks.on_first(lambda: self._is_overtaken(manifest)):  # noqa: B023
                continue
            held = ranks.gather(ranks.each(lambda: self._whole_files(local, manifest)))  # noqa: B023
            senders = {file: rank for rank, files in enumerate(held) for file in files}
            if lost := sorted(manifest.files.keys() - senders.keys()):
                warnings.warn(
                    f"Step {manifest.step} was never uploaded, and no machine has {lost[0]} whole in "
                    f"{self.store.uri(local)}. The run goes on without it.",
                    stacklevel=2,
                )
                # The machine that has it may yet come back.
                leftovers = [name for name in leftovers if name != local]
                continue
            log.info("Uploading step %d from %s", manifest.step, self.store.uri(local))
            self.send(local, [file for file, rank in senders.items() if rank == ranks.rank], manifest, ranks)
        for local in leftovers:
            self.remove(local)
        ranks.all_max(0)  # so that none removes what another goes on to write

    def remove(self, local: str) -> None:
        shutil.rmtree(self.store.root / local, ignore_errors=True)  # Ranks on one disk all do this at once.

    def _is_overtaken(self, manifest: Manifest) -> bool:
        """Runs of other names may share the folder, and their saves don't replace this one."""
        name = manifest.config.get("run_name")
        return any(
            sent.sequence >= manifest.sequence
            and (sent.run_id == manifest.run_id or sent.config.get("run_name") == name)
            for sent in self._folder.catalog().manifests.values()
        )

    def _whole_files(self, local: str, manifest: Manifest) -> list[str]:
        whole = []
        for file, saved in manifest.files.items():
            with (
                contextlib.suppress(FileNotFoundError),
                (self.store.root / local / file).open("rb") as stream,
            ):
                if FileRecord.of_stream(stream) == saved:
                    whole.append(file)
        return whole
