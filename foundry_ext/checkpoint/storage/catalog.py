"""What a save folder holds, and whether a checkpoint in it is whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.storage.manifest import (
    MANIFEST,
    METADATA,
    STARTED,
    STATE,
    DamagedCheckpoint,
    FileRecord,
    Manifest,
)
from foundry_ext.checkpoint.storage.stores import LocalStore, Store


@dataclass(frozen=True)
class Entry:
    """A checkpoint with a readable manifest. `name` is its folder within `store`."""

    store: Store
    name: str
    manifest: Manifest

    @property
    def uri(self) -> str:
        return self.store.uri(self.name)

    def fetch(self, file: str) -> Path:
        try:
            if file not in self.manifest.files:
                raise FileNotFoundError
            return self.store.fetch(join(self.name, file))
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{self.uri}/{file} is missing") from None

    def verify(self, ranks: Ranks) -> None:
        """Raise DamagedCheckpoint, on every rank, unless each file is as saved. Ranks share the reading."""

        def check_own_share() -> None:
            for file in sorted(self.manifest.files)[ranks.rank :: ranks.size]:
                path, saved = self.fetch(file), self.manifest.files[file]
                if (size := path.stat().st_size) != saved.size:
                    raise DamagedCheckpoint(
                        f"{self.uri}/{file} has {size} bytes where {saved.size} were saved"
                    )
                if FileRecord.of_file(path) != saved:
                    raise DamagedCheckpoint(f"{self.uri}/{file} was altered after it was saved")

        ranks.each(check_own_share)
        if isinstance(self.store, LocalStore):
            ranks.each(lambda: all(self.fetch(file) for file in self.manifest.files))


@dataclass
class Catalog:
    manifests: dict[str, Manifest] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)  # what is wrong with each
    unfinished: list[str] = field(default_factory=list)  # names of saves that were cut short
    taken: set[str] = field(default_factory=set)  # every file and folder


def scan(store: Store, depth: int, known: dict[str, Manifest] | None = None) -> Catalog:
    """List the checkpoints that are `depth` folders down. `known` spares reading manifests again."""
    catalog = Catalog()
    files = set(store.files(depth))
    for file in files:
        catalog.taken |= {file, *map(str, PurePosixPath(file).parents)}
    for name in sorted({file.rpartition("/")[0] for file in files if file.count("/") == depth}):
        has_our_files = {join(name, STATE), join(name, METADATA)} <= files
        if join(name, MANIFEST) in files:
            try:
                catalog.manifests[name] = (known or {}).get(name) or read_manifest(store, name)
            except DamagedCheckpoint as damage:
                if has_our_files:  # otherwise it is some other program's manifest.json
                    catalog.unreadable.append(str(damage))
        elif join(name, STARTED) in files:
            catalog.unfinished.append(name)
        elif has_our_files:
            catalog.unreadable.append(f"{store.uri(name)}/{MANIFEST} is missing")
    return catalog


def read_manifest(store: Store, name: str) -> Manifest:
    return Manifest.parse(store.read(join(name, MANIFEST)), store.uri(name))


def newest_run(entries: Iterable[Entry]) -> list[Entry]:
    """The checkpoints of the run that saved last, furthest first."""
    entries = list(entries)
    if not entries:
        return []
    run_id = max(entries, key=lambda entry: entry.manifest.sequence).manifest.run_id
    own = [entry for entry in entries if entry.manifest.run_id == run_id]
    return sorted(own, key=lambda entry: (entry.manifest.step, entry.manifest.sequence), reverse=True)


def join(folder: str, file: str) -> str:
    return f"{folder}/{file}" if folder else file
