"""Files by their location: on this machine, or in a bucket. Requests to a bucket wait out a short outage."""

import functools
import io
import itertools
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from foundry_ext.files import write_atomically
from foundry_ext.redaction import hide_in_text
from foundry_ext.storage.buckets import REQUESTS_AT_ONCE as REQUESTS_AT_ONCE
from foundry_ext.storage.buckets import SCHEMES, key_of, replace_if_unchanged, request
from foundry_ext.storage.buckets import StorageError as StorageError

_FIRST_READ, _LONGEST_READ = 1 << 16, 1 << 24
_OPEN_FILES = 256


@dataclass(frozen=True, slots=True)
class File:
    """A file on this machine or an object in a bucket, as it was when it was listed."""

    location: str
    size: int
    version: str  # changes whenever the content may have

    def __str__(self) -> str:
        return self.location

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Download(self)) if is_remote(self.location) else open(self.location, "rb")


def is_remote(location: str) -> bool:
    return "://" in location or location.startswith("dbfs:")


def describe(location: str) -> File:
    if is_remote(location):
        if (found := next(list_objects(location, 1), None)) is None or found.location != location:
            raise FileNotFoundError(2, "No such object", location)
        return found
    info = os.stat(location)
    # The change time catches an edit whose modification time was put back, as `cp -p` and rsync do.
    return File(location, info.st_size, f"{info.st_mtime_ns} {info.st_ctime_ns}")


def exists(location: str) -> bool:
    try:
        return bool(describe(location))
    except (FileNotFoundError, NotADirectoryError):
        return False


def names_in(folder: str) -> set[str]:
    if is_remote(folder):
        return set(names_starting_with(folder, ""))
    return set(os.listdir(folder)) if os.path.isdir(folder) else set()


def names_starting_with(folder: str, start: str) -> list[str]:
    """The objects at any depth under a bucket's `folder` whose names, from there, begin with `start`."""
    prefix = key_of(f"{folder}/")
    found = request("list", folder, lambda bucket, _: list(bucket.list(prefix + start)))
    return [key.removeprefix(prefix) for key, _, _ in found]


def list_objects(prefix: str, limit: int | None = None) -> Iterator[File]:
    """The objects whose address starts with `prefix`, in the order of their keys."""
    if not prefix.startswith(SCHEMES):
        raise StorageError(
            f"'{hide_in_text(prefix)}' is neither on this machine nor under s3:// or gs://. Download it "
            "first, or use dataset.remote for MDS shards and dataset.hf_name for a hub dataset."
        )
    root = prefix.removesuffix(key_of(prefix)).rstrip("/")
    found = request("list", prefix, lambda bucket, key: list(itertools.islice(bucket.list(key), limit)))
    return (File(f"{root}/{key}", size, version) for key, size, version in found)


def read(location: str) -> bytes:
    return read_versioned(location)[0] if is_remote(location) else Path(location).read_bytes()


def read_versioned(location: str, patient: bool = True) -> tuple[bytes, str | None]:
    """An object, and its version for `replace`. Unless `patient`, an outage raises at once."""
    return request("read", location, lambda bucket, key: bucket.read(key), patient)


def read_range(location: str, start: int, stop: int) -> bytes:
    """Fetches no more than is asked for. It is shorter where the file ends first."""
    if is_remote(location):
        return request("read", location, lambda bucket, key: bucket.read(key, start, stop - 1))[0]
    file = _opened(location)  # held, so that another thread can't have it closed meanwhile
    return os.pread(file.descriptor, stop - start, start)


class _OpenFile:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        if hasattr(os, "posix_fadvise"):  # read-ahead would fetch hundreds of times a shuffled row's size
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)


_opened = functools.lru_cache(_OPEN_FILES)(_OpenFile)


def close_files() -> None:
    """A file that `read_range` keeps open may have been replaced since."""
    _opened.cache_clear()


def write(location: str, content: bytes) -> None:
    """All or nothing."""
    if is_remote(location):
        request("write", location, lambda bucket, key: bucket.write(key, content))
    else:
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(location), content)


def replace(location: str, content: bytes, version: str | None, patient: bool = True) -> bool:
    """Write an object unless someone else has since `version`. A bucket that can't tell just writes."""
    return request(
        "write", location, lambda bucket, key: replace_if_unchanged(bucket, key, content, version), patient
    )


def upload(path: Path, location: str) -> None:
    request("upload", location, lambda bucket, key: bucket.upload(key, path))


def download(location: str, path: Path) -> None:
    """All or nothing."""
    partial = path.with_name(f".{path.name}.partial")
    request("read", location, lambda bucket, key: bucket.download(key, partial))
    partial.replace(path)


def remove(location: str) -> None:
    if is_remote(location):
        request("remove", location, lambda bucket, key: bucket.remove(key))
    else:
        os.unlink(location)


class _Download(io.RawIOBase):
    """Reads further ahead the longer it is read in order."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._held, self._held_from = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= (offset := self._position - self._held_from) < len(self._held):
            ahead = min(4 * len(self._held), _LONGEST_READ) if offset == len(self._held) else 0
            stop = self._position + max(len(buffer), ahead, _FIRST_READ)
            self._held = read_range(self._file.location, self._position, stop)
            self._held_from, offset = self._position, 0
        part = self._held[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
