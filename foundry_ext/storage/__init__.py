"""Files on this machine, or under s3:// or gs://, by their location.

Checkpoints use Composer's object stores, which can neither read a range nor list sizes. The clients here
take their credentials from the same places.
"""

import contextlib
import functools
import io
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from foundry_ext.config.redaction import hide_in_text
from foundry_ext.errors import DataError
from foundry_ext.files import write_atomically

REQUESTS_AT_ONCE = 32
_SCHEMES = ("s3://", "gs://")
_FIRST_READ, _LONGEST_READ = 1 << 16, 1 << 24
_OPEN_FILES = 256


@dataclass(frozen=True, slots=True)
class File:
    location: str
    size: int
    version: str  # changes whenever the content may have

    def __str__(self) -> str:
        return self.location

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Download(self)) if is_remote(self.location) else open(self.location, "rb")


def is_remote(location: str) -> bool:
    return location.startswith(_SCHEMES)


def describe(location: str) -> File:
    if is_remote(location):
        if (found := next(list_objects(location), None)) is None or found.location != location:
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
        return {file.location[len(folder) + 1 :] for file in list_objects(f"{folder}/")}
    return set(os.listdir(folder)) if os.path.isdir(folder) else set()


def list_objects(prefix: str) -> Iterator[File]:
    """The objects whose address starts with `prefix`, in the order of their keys."""
    with _bucket_of(prefix) as (bucket, key):
        for name, size, version in bucket.list(key):
            yield File(prefix.removesuffix(key).rstrip("/") + f"/{name}", size, version)


def read(location: str) -> bytes:
    if not is_remote(location):
        return Path(location).read_bytes()
    with _bucket_of(location) as (bucket, key):
        return bucket.read(key, 0, None)


def read_range(location: str, start: int, stop: int) -> bytes:
    """Fetches no more than is asked for. It is shorter where the file ends first."""
    if not is_remote(location):
        file = _opened(location)  # held, so that another thread can't have it closed meanwhile
        return os.pread(file.descriptor, stop - start, start)
    with _bucket_of(location) as (bucket, key):
        return bucket.read(key, start, stop - 1)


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
        with _bucket_of(location) as (bucket, key):
            bucket.write(key, content)
    else:
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(location), content)


def remove(location: str) -> None:
    if is_remote(location):
        with _bucket_of(location) as (bucket, key):
            bucket.remove(key)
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


class _S3Bucket:
    def __init__(self, name: str, **settings: str | None) -> None:
        import boto3
        from botocore.config import Config

        config = Config(retries={"mode": "standard"}, max_pool_connections=REQUESTS_AT_ONCE)
        self._name, self._client = name, boto3.Session().client("s3", config=config, **settings)

    def list(self, prefix: str) -> Iterator[tuple[str, int, str]]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix):
            yield from ((each["Key"], each["Size"], each["ETag"]) for each in page.get("Contents", ()))

    def read(self, key: str, first: int, last: int | None) -> bytes:
        from botocore.exceptions import BotoCoreError

        def fetch() -> Any:
            part = {} if last is None else {"Range": f"bytes={first}-{last}"}
            return self._client.get_object(Bucket=self._name, Key=key, **part)["Body"]

        body = fetch()
        try:
            return body.read()
        except BotoCoreError:  # the client retries a request, but not a body that breaks off
            return fetch().read()

    def write(self, key: str, content: bytes) -> None:
        self._client.put_object(Bucket=self._name, Key=key, Body=content)

    def remove(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=key)


class _GoogleBucket:
    def __init__(self, name: str) -> None:
        from google.cloud.storage import Client
        from google.cloud.storage.retry import DEFAULT_RETRY
        from requests.adapters import HTTPAdapter

        client = Client(project=None)
        client._http.mount("https://", HTTPAdapter(pool_maxsize=REQUESTS_AT_ONCE))
        self._bucket, self._retry = client.bucket(name), DEFAULT_RETRY

    def list(self, prefix: str) -> Iterator[tuple[str, int, str]]:
        return (
            (blob.name, blob.size, str(blob.generation)) for blob in self._bucket.list_blobs(prefix=prefix)
        )

    def read(self, key: str, first: int, last: int | None) -> bytes:
        return self._bucket.blob(key).download_as_bytes(
            start=first, end=last, raw_download=True, checksum=None
        )

    def write(self, key: str, content: bytes) -> None:
        self._bucket.blob(key).upload_from_string(content, retry=self._retry)

    def remove(self, key: str) -> None:
        self._bucket.blob(key).delete()


@functools.cache
def _bucket(scheme: str, name: str, endpoint: str | None, process: int) -> _S3Bucket | _GoogleBucket:
    """One for each process: a forked worker must not share its parent's connections."""
    if scheme == "s3":
        return _S3Bucket(name, endpoint_url=endpoint)
    if "GCS_KEY" in os.environ and "GCS_SECRET" in os.environ:
        keys = {"aws_access_key_id": os.environ["GCS_KEY"], "aws_secret_access_key": os.environ["GCS_SECRET"]}
        return _S3Bucket(
            name, endpoint_url=endpoint or "https://storage.googleapis.com", region_name="auto", **keys
        )
    return _GoogleBucket(name)


@contextlib.contextmanager
def _bucket_of(location: str) -> Iterator[tuple[_S3Bucket | _GoogleBucket, str]]:
    scheme, _, rest = location.partition("://")
    name, _, key = rest.partition("/")
    endpoint = os.environ.get("S3_ENDPOINT_URL" if scheme == "s3" else "STORAGE_EMULATOR_HOST")
    try:
        yield _bucket(scheme, name, endpoint, os.getpid()), key
    except Exception as failure:  # each client has exceptions of its own
        if type(failure).__name__ == "NoSuchKey" or "No such object" in str(failure):
            raise FileNotFoundError(2, "No such object", location) from None
        fault = hide_in_text(f"{location} couldn't be reached ({type(failure).__name__}: {failure}"[:400])
        raise DataError(f"{fault}). Check the bucket's name, the credentials and the network.") from failure
