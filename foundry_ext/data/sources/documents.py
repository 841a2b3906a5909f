"""What a source of documents is, and the checks and clean-up that make its formats interchangeable."""

import hashlib
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from foundry_ext.errors import DataError, nearest_hint
from foundry_ext.storage import File

RECORD_LIMIT = 1 << 26  # characters in one record, which is held in memory whole
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")

Record = tuple[int, object]  # the line or row where a record starts, and the record or its text
Document = str | Iterator[str] | np.ndarray  # a text, a long text in blocks, or token ids
ReportProgress = Callable[[float], None]  # takes the share of the source that has been read


class Source(ABC):
    """Documents in a fixed order."""

    name: str
    row_count = 1  # of MDS shards, for a stream's `choose`
    left_out_splits: Sequence[str] = ()  # files named like a test or validation split
    size = 1 << 40  # bytes, for grouping small files; a source that can't tell counts as large

    @abstractmethod
    def signature(self) -> object:
        """JSON values, cheap to get, that change whenever the documents may have."""

    def content_key(self) -> object:
        """JSON values that identify the documents even if they move. Asked for when the signature is new."""
        return self.signature()

    def units(self) -> list["Source"]:
        """The parts that are cached one by one, such as files."""
        return [self]

    def has_changed(self) -> bool:
        """Whether it has changed since it was opened."""
        return False

    def summary(self, stream: str = "") -> str:
        """For the run's header. `stream` is the source's name in a mixture."""
        return f"{stream}: {self.name}" if stream else self.name

    @abstractmethod
    def documents(self, report: ReportProgress) -> Iterator[Any]:
        """Texts or token ids, or fine-tuning's examples. `report` is told the share that has been read."""


class Fields(ABC):
    """Which fields of a record are read, and the document that they make."""

    key: object  # JSON values, for the cache
    likely_names: list[str]  # a table's header probably has one of these

    @abstractmethod
    def columns(self, names: list[str], place: str) -> list[str]:
        """The ones to read, of a table with these columns."""

    @abstractmethod
    def documents(self, records: Iterable[Record], where: str) -> Iterator[Any]:
        """`where` plus a record's number names it, as in 'a.csv, line 7'."""


class TextField(Fields):
    def __init__(self, name: str) -> None:
        self.key, self.likely_names, self._name = name, [name], name

    def columns(self, names: list[str], place: str) -> list[str]:
        return [find_field(names, self._name, place)]

    def documents(self, records: Iterable[Record], where: str) -> Iterator[str]:
        """Each record's text, cleaned."""
        name, empty_count, first_empty = self._name, 0, 0
        for number, value in records:
            place = f"{where} {number}"
            if isinstance(value, dict):
                value = value[name if name in value else find_field(value, name, place)]
            elif not isinstance(value, str):
                raise DataError(f"{place}: expected an object with a '{name}' field. Fix or remove it.")
            text = "" if value is None else checked_text(value, place).rstrip()
            if text := _LEADING_BLANK_LINES.sub("", text):
                yield text
            else:
                empty_count, first_empty = empty_count + 1, first_empty or number
        if empty_count:
            warnings.warn(
                f"{where} {first_empty}: the text is empty or null. Records like it in this source, "
                f"{empty_count:,} in all, were left out.",
                stacklevel=2,
            )


def file_digest(file: File) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def too_long(place: str) -> DataError:
    return DataError(
        f"{place}: the record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Split it, or save it as a .txt file, which has no limit."
    )


def find_field(names: Iterable[str], wanted: str, place: str, role: str = "text") -> str:
    """The name of a field as this record spells it."""
    names = list(names)
    matches = [name for name in names if (name == wanted if wanted in names else same_name(name, wanted))]
    if len(matches) > 1:
        raise DataError(f"{place}: several fields are named '{wanted}'. Rename all but one.")
    if not matches:
        listed = ", ".join(repr(name[:40]) for name in names[:8]) or "nothing"
        raise DataError(
            f"{place}: there is no field '{wanted}', only {listed}. "
            f"Set dataset.{role}_field to the one that holds the {role}.{nearest_hint(wanted, names)}"
        )
    return matches[0]


def same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def checked_text(value: object, place: str) -> str:
    """Valid text with line feeds for line ends, and no byte order mark."""
    if not isinstance(value, str | bytes):
        raise DataError(
            f"{place}: the text field holds a value of type {type(value).__name__}, not text. "
            "Fix the record, or set dataset.text_field to another field."
        )
    if len(value) > RECORD_LIMIT:
        raise too_long(place)
    try:
        if isinstance(value, bytes):
            value = value.decode()
        elif not value.isascii():
            value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    except UnicodeError as failure:
        raise DataError(f"{place}: the text is not valid Unicode ({failure}). Fix it.") from None
    return value.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")


def trimmed(blocks: Iterable[str]) -> Iterator[str]:
    """A document that comes in blocks, cleaned at both ends as `TextField` cleans a record."""
    held, started = "", False
    for block in blocks:
        held += block
        if not started:
            held = _LEADING_BLANK_LINES.sub("", held)
        # Trailing white space is held back until text follows it, or until it passes the limit.
        if ready := (held.rstrip() if len(held) <= RECORD_LIMIT else held):
            yield ready
            held, started = held[len(ready) :], True
