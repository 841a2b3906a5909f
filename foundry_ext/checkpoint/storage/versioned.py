"""Conditional writes to S3 and GCS, which Composer's object stores don't offer."""

import os
from typing import Any

from composer.utils import GCSObjectStore, ObjectStore, S3ObjectStore

_LOST_THE_RACE = (412, 409)  # The condition failed, or another write was in progress.
_NOT_IMPLEMENTED = 501  # from some servers that speak S3


def read(store: ObjectStore, key: str) -> tuple[bytes, str] | None:
    """An object and its version, or None if this kind of store has no versions."""
    try:
        if isinstance(store, S3ObjectStore):
            found = store.client.get_object(Bucket=store.bucket, Key=store.get_key(key))
            return found["Body"].read(), found["ETag"]
        if isinstance(store, GCSObjectStore) and store.use_gcs_sdk:
            blob = store.bucket.blob(store.get_key(key))
            return blob.download_as_bytes(), str(blob.generation)
    except Exception as error:
        if http_status(error) == 404:
            raise FileNotFoundError(key) from error
        raise
    return None


def replace(store: ObjectStore, key: str, content: bytes, version: str | None) -> bool | None:
    """Whether the object still had `version`, and so was written. None if the store can't compare."""
    try:
        if isinstance(store, S3ObjectStore):
            options = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
            if "S3_CANNED_ACL" in os.environ:  # as in Composer's uploads
                options["ACL"] = os.environ["S3_CANNED_ACL"]
            store.client.put_object(Bucket=store.bucket, Key=store.get_key(key), Body=content, **options)
            return True
        if isinstance(store, GCSObjectStore) and store.use_gcs_sdk:
            blob = store.bucket.blob(store.get_key(key))
            blob.upload_from_string(content, if_generation_match=int(version or 0))
            return True
    except Exception as error:
        if http_status(error) in _LOST_THE_RACE or (version and http_status(error) == 404):
            return False
        if http_status(error) != _NOT_IMPLEMENTED:
            raise
    return None


def http_status(error: BaseException | None) -> int | None:
    """Of an error from boto3 or from Google's client."""
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "code", None)
