"""Where checkpoints are kept: a folder on disk, or a prefix in a bucket."""

import contextlib
import hashlib
import os
from pathlib import Path

from filelock import FileLock

from foundry_ext import storage
from foundry_ext.storage.buckets import key_of


class LocalStore:
    """The files under a folder, by their names from there."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def uri(self, name: str = "") -> str:
        return str(self.root / name)

    def files(self, depth: int) -> list[str]:
        """The files that are at most `depth` folders down. Links to folders aren't followed."""
        names = []
        for folder, subfolders, files in os.walk(self.root):
            relative = Path(folder).relative_to(self.root)
            names += [(relative / file).as_posix() for file in files]
            if len(relative.parts) >= depth:
                subfolders.clear()
        return names

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def fetch(self, name: str) -> Path:
        """A path on this machine that holds the file."""
        path = self.root / name
        path.stat()
        return path

    def write(self, name: str, content: bytes) -> None:
        """Durably, and all or nothing."""
        storage.write(self.uri(name), content)
        sync_folder((self.root / name).parent)


class RemoteStore:
    """The same for a bucket. Files are fetched into `scratch`."""

    def __init__(self, uri: str, scratch: Path) -> None:
        self._uri = uri.rstrip("/")
        self._downloads = scratch / hashlib.sha256(self._uri.encode()).hexdigest()[:16]

    def uri(self, name: str = "") -> str:
        return f"{self._uri}/{name}".rstrip("/")

    def key(self, name: str) -> str:
        return key_of(self.uri(name))

    def files(self, depth: int) -> list[str]:
        return [name for name in storage.names_in(self._uri) if name.count("/") <= depth]

    def read(self, name: str) -> bytes:
        return storage.read(self.uri(name))

    def fetch(self, name: str) -> Path:
        """Download a file, once for all the processes of this machine."""
        path = self._downloads / "files" / (name or "file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._downloads / f"{hashlib.sha256(name.encode()).hexdigest()}.lock"):
            if not path.exists():
                storage.download(self.uri(name), path)
        return path

    def write(self, name: str, content: bytes) -> None:
        storage.write(self.uri(name), content)


Store = LocalStore | RemoteStore


def open_store(location: str, scratch: Path) -> Store:
    """`scratch` is a local folder for downloads, which the caller removes."""
    if storage.is_remote(location):
        return RemoteStore(location, scratch)
    return LocalStore(Path(location).expanduser())


def sync_folder(folder: Path) -> None:
    """Make a folder's new entries survive a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
