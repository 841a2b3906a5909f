"""Where checkpoints are kept: a folder on disk, or a prefix in a bucket."""

import contextlib
import hashlib
import os
from pathlib import Path

from filelock import FileLock

from foundry_ext import storage
from foundry_ext.storage.buckets import key_of


class Store:
    """The files under `location`, by their names from there.

    A bucket's are downloaded into `scratch`, a local folder that the caller removes.
    """

    def __init__(self, location: str | Path, scratch: Path) -> None:
        self.is_remote, self.scratch = storage.is_remote(str(location)), scratch
        self.root = Path(location).expanduser()  # of a store on disk
        self._location = str(location).rstrip("/")

    def at(self, location: str | Path) -> "Store":
        return Store(location, self.scratch)

    def uri(self, name: str = "") -> str:
        return f"{self._location}/{name}".rstrip("/") if self.is_remote else str(self.root / name)

    def real_uri(self) -> str:
        """Absolute, and with the links on a disk followed."""
        return self.uri() if self.is_remote else str(self.root.resolve())

    def follow_link(self) -> "Store":
        """In a bucket, Composer's link `latest` is a file `latest.symlink` that holds a key."""
        if self.is_remote:
            with contextlib.suppress(FileNotFoundError):
                key = storage.read(self.uri().removesuffix(".symlink") + ".symlink").decode().strip()
                return self.at(self.uri().removesuffix(key_of(self.uri())) + key)
        return self

    def files(self, depth: int) -> list[str]:
        """The files that are at most `depth` folders down. Links to folders aren't followed."""
        if self.is_remote:
            return [name for name in storage.names_in(self.uri()) if name.count("/") <= depth]
        names = []
        for folder, subfolders, files in os.walk(self.root):
            relative = Path(folder).relative_to(self.root)
            names += [(relative / file).as_posix() for file in files]
            if len(relative.parts) >= depth:
                subfolders.clear()
        return names

    def is_file(self) -> bool:
        if self.is_remote and not key_of(self.uri()):  # the whole bucket
            return False
        try:
            return self.fetch("").is_file()
        except FileNotFoundError:
            return False

    def read(self, name: str) -> bytes:
        return storage.read(self.uri(name))

    def fetch(self, name: str) -> Path:
        """A file's path on this machine. It is downloaded once for all the machine's processes."""
        if not self.is_remote:
            return self.root / name
        path = self.scratch / hashlib.sha256(self.uri(name).encode()).hexdigest()
        self.scratch.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                storage.download(self.uri(name), path)
        return path

    def write(self, name: str, content: bytes) -> None:
        """Durably, and all or nothing."""
        storage.write(self.uri(name), content)
        if not self.is_remote:
            sync_folder((self.root / name).parent)


def sync_folder(folder: Path) -> None:
    """Make a folder's new entries survive a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
