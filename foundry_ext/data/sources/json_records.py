"""Read JSON and JSON Lines a record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foundry_ext.data.sources import documents
from foundry_ext.data.sources.documents import Record, find_field, too_long
from foundry_ext.errors import DataError

# Files that were joined end to end have byte order marks between their records.
_CONTENT = re.compile(r"[^\s\ufeff\x1e]")
_LONGEST_LITERAL = 16
_DECODER = json.JSONDecoder()


def json_records(blocks: Iterator[str], path: Path, field: str) -> Iterator[Record]:
    """Objects or strings, one after another or in lists. The suffix doesn't say which."""
    for line, value in _Scanner(blocks, path).values():
        if isinstance(value, dict):
            name = field if field in value else find_field(value, field, f"{path}, line {line}")
            yield Record(line, value[name])
        elif isinstance(value, str):
            yield Record(line, value)
        else:
            raise DataError(
                f"{path}, line {line}: expected an object with a '{field}' field, "
                f"but found {json.dumps(value)[:40]}. Fix or remove the record."
            )


class _Scanner:
    """Feeds the standard decoder from a window on the file, so that a huge list is never held whole."""

    def __init__(self, blocks: Iterator[str], path: Path) -> None:
        self._blocks = blocks
        self._path = path
        self._window = ""
        self._position = 0
        self._line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        while next_character := self._peek():
            if next_character != "[":
                yield self._value()
                continue
            self._position += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._position += 1
                elif self._peek() != "]":
                    raise self._broken("expecting ',' or ']'")
            self._position += 1

    def _peek(self) -> str:
        """Move to the next character that isn't white space and return it; empty at the end of the file."""
        while not (found := _CONTENT.search(self._window, self._position)):
            self._move_to(len(self._window))
            if not self._widen():
                return ""
        self._move_to(found.start())
        return found[0]

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as failure:
                near_the_end = failure.pos >= len(self._window) - _LONGEST_LITERAL
                may_go_on = near_the_end or failure.msg.startswith("Unterminated string")
                if not (may_go_on and self._widen()):
                    raise self._broken(failure.msg.removesuffix(" at"), failure.pos) from None
            except (RecursionError, ValueError):
                raise self._broken("nested too deeply, or a number is too long") from None
        line = self._line
        if end - self._position > documents.RECORD_LIMIT:
            raise too_long(f"{self._path}, line {line}")
        self._move_to(end)
        return line, value

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _widen(self) -> bool:
        """Double what is left of the window, which keeps the retries on one long record linear in time."""
        rest = self._window[self._position :]
        if len(rest) > documents.RECORD_LIMIT:
            raise too_long(f"{self._path}, line {self._line}")
        parts, size = [rest], len(rest)
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size > min(2 * len(rest), documents.RECORD_LIMIT):
                break
        if size == len(rest):
            return False
        self._window, self._position = "".join(parts), 0
        return True

    def _broken(self, reason: str, position: int = 0) -> DataError:
        later_lines = self._window.count("\n", self._position, position)
        seen_at = f", seen on line {self._line + later_lines}" if later_lines else ""
        return DataError(
            f"{self._path}, line {self._line}: the record is not valid JSON ({reason}{seen_at}). "
            "Fix or remove it."
        )
