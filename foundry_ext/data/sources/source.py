"""What the token cache needs from a place that holds documents."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

# A text, a text too large to hold that comes in blocks, or tokens that are ready.
Document = str | Iterator[str] | np.ndarray
# Told the share of the source that has been read, from 0 to 1.
ReportProgress = Callable[[float], None]


class Source(ABC):
    """Documents in a fixed order."""

    name: str

    @abstractmethod
    def signature(self) -> Any:
        """Plain values, cheap to get, that change whenever the documents may have."""

    def content_key(self) -> Any:
        """Plain values that identify the documents wherever they lie. Asked when the signature is new."""
        return self.signature()

    @abstractmethod
    def documents(self, report: ReportProgress) -> Iterator[Document]: ...


def file_signatures(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    # The change time catches an edit whose modification time was put back, as `cp -p` and rsync do.
    found = ((path, path.stat()) for path in paths)
    return [(str(path.resolve()), info.st_size, info.st_mtime_ns, info.st_ctime_ns) for path, info in found]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
