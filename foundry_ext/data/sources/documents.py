"""What every reader yields, and the checks and clean-up that make formats interchangeable."""

import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from foundry_ext.errors import DataError, nearest_hint

RECORD_LIMIT = 1 << 26  # characters in one record, which is held in memory whole

_BLANK_START = re.compile(r"\s*\n")
_MOST_FIELDS_LISTED = 8


class Record(NamedTuple):
    """The value of a record's text field, and the line or row where the record starts."""

    number: int
    text: Any


def too_long(place: str) -> DataError:
    return DataError(
        f"{place}: the record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Split it, or save it as a .txt file, which has no limit."
    )


def find_field(names: Iterable[str], wanted: str, place: str) -> str:
    """The name of the text field as this record spells it."""
    names = list(names)
    matches = [name for name in names if name == wanted] or [
        name for name in names if same_name(name, wanted)
    ]
    if len(matches) > 1:
        raise DataError(f"{place}: several fields are named '{wanted}'. Rename all but one.")
    if not matches:
        listed = ", ".join(repr(name[:40]) for name in names[:_MOST_FIELDS_LISTED]) or "nothing"
        raise DataError(
            f"{place}: there is no field '{wanted}', only {listed}. "
            f"Set dataset.text_field to the one that holds the text.{nearest_hint(wanted, names)}"
        )
    return matches[0]


def same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def texts_of(records: Iterable[Record], where: str) -> Iterator[str]:
    """Each record's text, cleaned. `where` plus a record's number names it, as in 'a.csv, line 7'."""
    empty_count, first_empty = 0, 0
    for number, value in records:
        text = "" if value is None else _checked(value, where, number)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if text := _without_blank_start(text.removeprefix("\ufeff").rstrip()):
            yield text
        else:
            empty_count, first_empty = empty_count + 1, first_empty or number
    if empty_count:
        warnings.warn(
            f"{where} {first_empty}: the text is empty or null. Records like it in this source, "
            f"{empty_count:,} in all, were left out.",
            stacklevel=2,
        )


def _checked(value: Any, where: str, number: int) -> str:
    if not isinstance(value, str | bytes):
        raise DataError(
            f"{where} {number}: the text field holds a value of type {type(value).__name__}, not text. "
            "Fix the record, or set dataset.text_field to another field."
        )
    if len(value) > RECORD_LIMIT:
        raise too_long(f"{where} {number}")
    try:
        if isinstance(value, bytes):
            return value.decode()
        if not value.isascii():
            value.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    except UnicodeError as failure:
        raise DataError(f"{where} {number}: the text is not valid Unicode ({failure}). Fix it.") from None
    return value


def _without_blank_start(text: str) -> str:
    blank = _BLANK_START.match(text)
    return text[blank.end() :] if blank else text


def trimmed(blocks: Iterable[str]) -> Iterator[str]:
    """A document that comes in blocks, cleaned at both ends as `texts_of` cleans a record."""
    held, started = "", False
    for block in blocks:
        held += block
        if not started:
            held = _without_blank_start(held)
        # White space waits here until more text follows it, but not at any cost in memory.
        if ready := (held.rstrip() if len(held) <= RECORD_LIMIT else held):
            yield ready
            held, started = held[len(ready) :], True
