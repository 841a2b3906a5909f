"""Where checkpoints are kept: a folder on disk, or a prefix in one of Composer's object stores."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from composer.utils import maybe_create_object_store_from_uri
from filelock import FileLock

from foundry_ext.checkpoint.storage import versioned
from foundry_ext.config.redaction import hide_in_text
from foundry_ext.errors import CheckpointError, FoundryExtError
from foundry_ext.files import write_atomically


class LocalStore:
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
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        sync_folder(path.parent)


class RemoteStore:
    """Uses Composer's clients, so that credentials and endpoints are set as they are for Foundry."""

    def __init__(self, uri: str, scratch: Path) -> None:
        self._uri = uri.rstrip("/")
        self._prefix = urlparse(self._uri).path.lstrip("/")
        self._downloads = scratch / hashlib.sha256(self._uri.encode()).hexdigest()[:16]
        with self._explained("open", ""):
            self._client: Any = maybe_create_object_store_from_uri(self._uri)

    def uri(self, name: str = "") -> str:
        return f"{self._uri}/{name}".rstrip("/")

    def key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def files(self, depth: int) -> list[str]:
        return [name for name in self.starting_with("") if name.count("/") <= depth]

    def starting_with(self, start: str) -> list[str]:
        prefix = f"{self._prefix}/".lstrip("/")
        with self._explained("list", ""):
            return [key.removeprefix(prefix) for key in self._client.list_objects(prefix + start)]

    def read(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self._download(name, Path(folder, "file"))
            return Path(folder, "file").read_bytes()

    def fetch(self, name: str) -> Path:
        """Download a file, once for all the processes of this machine."""
        path = self._downloads / "files" / (name or "file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._downloads / f"{hashlib.sha256(name.encode()).hexdigest()}.lock"):
            if not path.exists():
                self._download(name, path)
        return path

    def write(self, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "file").write_bytes(content)
            self.upload(name, Path(folder, "file"))

    def read_versioned(self, name: str) -> tuple[bytes, str | None]:
        """A small file and its version, for `replace`. One that doesn't exist is empty and has None."""
        try:
            with self._explained("download", name):
                if (found := versioned.read(self._client, self.key(name))) is not None:
                    return found
            return self.read(name), None
        except FileNotFoundError:
            return b"", None

    def replace(self, name: str, content: bytes, version: str | None) -> bool:
        """Write unless someone else has since `version`. A store that can't tell just writes."""
        with self._explained("upload", name):
            written = versioned.replace(self._client, self.key(name), content, version)
        if written is None:
            self.write(name, content)
        return written is not False

    def upload(self, name: str, path: Path) -> None:
        with self._explained("upload", name):
            self._client.upload_object(self.key(name), str(path))

    def _download(self, name: str, path: Path) -> None:
        with self._explained("download", name):
            self._client.download_object(self.key(name), str(path))

    @contextlib.contextmanager
    def _explained(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each cloud's library has exceptions of its own
            # Composer reports S3's 403 as a missing file, and a good checkpoint would pass for damaged.
            cause = error.__cause__ if versioned.http_status(error.__cause__) == 403 else error
            missing = isinstance(cause, FileNotFoundError) and action == "download"
            if missing or isinstance(error, FoundryExtError):
                raise
            fault = hide_in_text(f"Could not {action} {self.uri(name)}: {str(cause).rstrip('.')}")
            remedy = "Check the bucket's name, the credentials and the network."
            raise CheckpointError(f"{fault}. {remedy}") from error


Store = LocalStore | RemoteStore


def is_remote(location: str) -> bool:
    return "://" in location or location.startswith("dbfs:")


def open_store(location: str, scratch: Path) -> Store:
    """`scratch` is a local folder for downloads, which the caller removes."""
    return RemoteStore(location, scratch) if is_remote(location) else LocalStore(Path(location).expanduser())


def sync_folder(folder: Path) -> None:
    """Make a folder's new entries survive a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
