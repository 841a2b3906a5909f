"""The file that commits a checkpoint: written last, it lists every other file with its digest."""

import dataclasses
import hashlib
import json
import re
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh128

from foundry_ext.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
METADATA = ".metadata"  # torch's index of the tensors
STATE = "state.json"
ASSETS = "assets"
STARTED = ".started-by-foundry-ext"  # proves that a folder without a manifest is ours


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's files are not the ones that were saved."""


class FileRecord(NamedTuple):
    """The digest is there to catch accidents. SHA-256 would take more CPU than all the rest of a save."""

    size: int
    xxh128: str

    @classmethod
    def of_bytes(cls, content: bytes) -> "FileRecord":
        return cls(len(content), xxh128(content).hexdigest())

    @classmethod
    def of_stream(cls, stream: BinaryIO) -> "FileRecord":
        digest = hashlib.file_digest(stream, xxh128)  # type: ignore[call-overload]
        return cls(stream.tell(), digest.hexdigest())


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of manifest.json."""

    name: str  # its folder's name when saved; a copy under another name is never deleted
    run_id: str  # shared by every checkpoint of one run, across resumes
    sequence: int  # counts the saves into one folder, so that the newest needs no clock
    step: int
    complete: bool  # whether it holds more than weights
    config: dict[str, Any]
    files: dict[str, FileRecord]
    best_step: int | None = None  # of the run so far, under keep_best

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT_VERSION, **dataclasses.asdict(self)}
        content["files"] = {name: record._asdict() for name, record in self.files.items()}
        if self.best_step is None:  # Earlier releases know no such key.
            del content["best_step"]
        content = json.loads(json.dumps(content, default=str))
        return json.dumps({**content, "xxh128": _digest(content)}, indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, raw: bytes, where: str) -> "Manifest":
        try:
            content = json.loads(raw)
            intact = content.pop("xxh128") == _digest(content)
            version = content.pop("format")
            if intact and version == FORMAT_VERSION:
                files = {name: FileRecord(**record) for name, record in content.pop("files").items()}
                manifest = cls(**content, files=files)
        except (ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise DamagedCheckpoint(f"{where}/{MANIFEST} is truncated or altered")
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{where} has checkpoint format {version}, and this version of foundry_ext reads format "
                f"{FORMAT_VERSION}. Upgrade foundry_ext."
            )
        for name in manifest.files:
            if not is_inside(name):
                raise DamagedCheckpoint(f"{where}/{MANIFEST} lists a file outside the checkpoint: {name}")
        return manifest


def is_inside(name: str) -> bool:
    """Whether a file name read from a checkpoint stays within its folder."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def is_our_file(name: str) -> bool:
    """Whether a save could have written `name`. Anything else in its folder was put there by someone."""
    # A kill can leave a file under its temporary name: write_atomically's, or release 0.1.0's `.tmp`.
    name = re.sub(r"^\.(.+)\.\w{8}\.partial$", r"\1", name).removesuffix(".tmp")
    fixed = (MANIFEST, METADATA, STATE, STARTED)
    return name in fixed or name.startswith(f"{ASSETS}/") or (name.endswith(".distcp") and "/" not in name)


def _digest(content: dict[str, Any]) -> str:
    return xxh128(json.dumps(content, sort_keys=True).encode()).hexdigest()
