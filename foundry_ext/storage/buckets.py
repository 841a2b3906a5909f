"""A client for each kind of bucket, and the one policy by which their requests are tried again."""

import functools
import logging
import os
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlparse

from foundry_ext.errors import CheckpointError, DataError
from foundry_ext.redaction import hide_in_text

log = logging.getLogger(__name__)

T = TypeVar("T")
SCHEMES = ("s3://", "gs://")
REQUESTS_AT_ONCE = 32
OUTAGE_SECONDS = 600.0  # how long a request is tried for
_LONGEST_PAUSE = 15.0
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LOST_THE_RACE = (404, 409, 412)  # A conditional write found the object gone, being written, or changed.
_NOT_IMPLEMENTED = 501  # from some servers that speak S3


class StorageError(DataError, CheckpointError):
    """A bucket, of data or of checkpoints, can't be reached or refuses a request."""


class S3Bucket:
    """On Amazon, or any service that speaks S3. Without `compares_versions`, `replace` just writes."""

    def __init__(self, name: str, compares_versions: bool = True, **settings: str | None) -> None:
        import boto3
        from botocore.config import Config

        self._name, self._compares_versions = name, compares_versions
        self._acl = {"ACL": os.environ["S3_CANNED_ACL"]} if "S3_CANNED_ACL" in os.environ else {}
        session = boto3.Session()
        config = Config(retries={"mode": "standard"}, max_pool_connections=REQUESTS_AT_ONCE)
        self._client = session.client("s3", config=config, **settings)
        if ".amazonaws.com" not in self._client.meta.endpoint_url:
            # Other services refuse the trailing checksums that boto3 sends by default (boto3#4400).
            config = config.merge(
                Config(
                    request_checksum_calculation="when_required", response_checksum_validation="when_required"
                )
            )
            self._client = session.client("s3", config=config, **settings)

    def list(self, prefix: str) -> Iterator[tuple[str, int, str]]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix):
            yield from ((each["Key"], each["Size"], each["ETag"]) for each in page.get("Contents", ()))

    def read(self, key: str, first: int = 0, last: int | None = None) -> tuple[bytes, str | None]:
        part = {} if last is None else {"Range": f"bytes={first}-{last}"}
        found = self._client.get_object(Bucket=self._name, Key=key, **part)
        return found["Body"].read(), found["ETag"]

    def write(self, key: str, content: bytes) -> None:
        self._client.put_object(Bucket=self._name, Key=key, Body=content, **self._acl)

    def replace(self, key: str, content: bytes, version: str | None) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            if self._compares_versions:
                self._client.put_object(Bucket=self._name, Key=key, Body=content, **self._acl, **condition)
                return
        except Exception as error:
            if http_status(error) != _NOT_IMPLEMENTED:
                raise
        self.write(key, content)

    def upload(self, key: str, path: Path) -> None:
        self._client.upload_file(str(path), self._name, key, ExtraArgs=dict(self._acl))

    def download(self, key: str, path: Path) -> None:
        self._client.download_file(self._name, key, str(path))

    def remove(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=key)


class GoogleBucket:
    """With Google's default credentials."""

    def __init__(self, name: str) -> None:
        from google.cloud.storage import Client
        from requests.adapters import HTTPAdapter

        client = Client(project=None)
        client._http.mount("https://", HTTPAdapter(pool_maxsize=REQUESTS_AT_ONCE))
        self._bucket = client.bucket(name)

    def list(self, prefix: str) -> Iterator[tuple[str, int, str]]:
        for blob in self._bucket.list_blobs(prefix=prefix):
            yield blob.name, blob.size, str(blob.generation)

    def read(self, key: str, first: int = 0, last: int | None = None) -> tuple[bytes, str | None]:
        blob = self._bucket.blob(key)
        content = blob.download_as_bytes(start=first, end=last, raw_download=True, checksum=None)
        return content, str(blob.generation)

    def write(self, key: str, content: bytes) -> None:
        self._bucket.blob(key).upload_from_string(content)

    def replace(self, key: str, content: bytes, version: str | None) -> None:
        self._bucket.blob(key).upload_from_string(content, if_generation_match=int(version or 0))

    def upload(self, key: str, path: Path) -> None:
        self._bucket.blob(key).upload_from_filename(str(path))

    def download(self, key: str, path: Path) -> None:
        self._bucket.blob(key).download_to_filename(str(path))

    def remove(self, key: str) -> None:
        self._bucket.blob(key).delete()


class ComposerBucket:
    """One of Composer's other stores, such as oci://. They list no sizes, so they hold only checkpoints."""

    def __init__(self, location: str) -> None:
        from composer.utils import maybe_create_object_store_from_uri

        store = maybe_create_object_store_from_uri(location)
        assert store is not None
        self._store = store

    def list(self, prefix: str) -> Iterator[tuple[str, int, str]]:
        return ((key, 0, "") for key in self._store.list_objects(prefix))

    def read(self, key: str, first: int = 0, last: int | None = None) -> tuple[bytes, str | None]:
        with tempfile.TemporaryDirectory() as folder:
            self.download(key, Path(folder, "file"))
            return Path(folder, "file").read_bytes()[first : None if last is None else last + 1], None

    def write(self, key: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "file").write_bytes(content)
            self.upload(key, Path(folder, "file"))

    def replace(self, key: str, content: bytes, version: str | None) -> None:
        self.write(key, content)

    def upload(self, key: str, path: Path) -> None:
        self._store.upload_object(key, str(path))

    def download(self, key: str, path: Path) -> None:
        self._store.download_object(key, str(path), overwrite=True)

    def remove(self, key: str) -> None:
        raise NotImplementedError("Composer's stores can't delete")


Bucket = S3Bucket | GoogleBucket | ComposerBucket


def key_of(location: str) -> str:
    """What follows the bucket's name."""
    if location.startswith(SCHEMES):  # A key may hold ? and #.
        return location.partition("://")[2].partition("/")[2]
    return urlparse(location).path.lstrip("/")


def request(verb: str, location: str, action: Callable[[Bucket, str], T], patient: bool = True) -> T:
    """Call `action` with the location's bucket and key.

    If `patient`, an outage is waited out. A missing object raises FileNotFoundError, and any other failure
    a StorageError, which says what couldn't be done in the words of `verb`.
    """
    began, attempt = time.monotonic(), 0
    while True:
        try:
            return action(_bucket_of(location), key_of(location))
        except Exception as error:  # Each client has exceptions of its own.
            status = http_status(error)
            is_missing = status == 404 or (status is None and isinstance(error, FileNotFoundError))
            if is_missing and verb in ("read", "remove") and "specified bucket" not in str(error):
                raise FileNotFoundError(2, "No such object", hide_in_text(location)) from None
            passwords = re.findall(r"://[^/:]*:([^/]+)@", location)  # A client may quote one on its own.
            fault = hide_in_text(f"Could not {verb} {location} ({type(error).__name__}: {error})", passwords)
            if not (patient and _may_pass(error)) or time.monotonic() - began >= OUTAGE_SECONDS:
                # Not chained: the client's own text may hold a password or a signature.
                raise StorageError(
                    f"{fault}. Check the bucket's name, the credentials and the network."
                ) from None
        attempt += 1
        if attempt == 3:
            log.warning("%s. Trying again for up to %.0f minutes.", fault, OUTAGE_SECONDS / 60)
        time.sleep(min(2**attempt / 8, _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1))


def replace_if_unchanged(bucket: Bucket, key: str, content: bytes, version: str | None) -> bool:
    try:
        bucket.replace(key, content, version)
    except Exception as error:
        if http_status(error) in _LOST_THE_RACE and "specified bucket" not in str(error):
            return False
        raise
    return True


def http_status(error: BaseException) -> int | None:
    """Of an error from boto3 or from Google's client, or of the one that it wraps."""
    for cause in _causes(error):
        response, code = getattr(cause, "response", None), getattr(cause, "code", None)
        if isinstance(response, dict):
            code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(code, int):
            return code
    return None


def _may_pass(error: BaseException) -> bool:
    """Whether the server is busy or the connection failed, unlike a refusal or a full disk."""
    import boto3.exceptions
    import botocore.exceptions
    import requests
    import urllib3.exceptions

    if (status := http_status(error)) is not None:
        return status in _PASSING_STATUSES or "RequestTimeout" in str(error)  # S3 gives that one a 400
    broken = (
        ConnectionError,
        TimeoutError,
        boto3.exceptions.RetriesExceededError,
        botocore.exceptions.ConnectionError,
        botocore.exceptions.HTTPClientError,
        botocore.exceptions.IncompleteReadError,
        requests.ConnectionError,
        requests.Timeout,
        urllib3.exceptions.ProtocolError,
    )
    return any(isinstance(cause, broken) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _bucket_of(location: str) -> Bucket:
    if not location.startswith(SCHEMES):
        return ComposerBucket(location)
    scheme, _, rest = location.partition("://")
    endpoint = os.environ.get("S3_ENDPOINT_URL" if scheme == "s3" else "STORAGE_EMULATOR_HOST")
    return _open_bucket(scheme, rest.partition("/")[0], endpoint, os.getpid())


@functools.cache
def _open_bucket(scheme: str, name: str, endpoint: str | None, process: int) -> Bucket:
    """One for each process: a forked worker must not share its parent's connections."""
    if scheme == "s3":
        return S3Bucket(name, endpoint_url=endpoint)
    if "GCS_KEY" not in os.environ or "GCS_SECRET" not in os.environ:
        return GoogleBucket(name)
    return S3Bucket(
        name,
        compares_versions=False,
        endpoint_url=endpoint or "https://storage.googleapis.com",
        region_name="auto",
        aws_access_key_id=os.environ["GCS_KEY"],
        aws_secret_access_key=os.environ["GCS_SECRET"],
    )
