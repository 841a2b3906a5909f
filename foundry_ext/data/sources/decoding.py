"""Read a file as text, whatever its compression, encoding and line ends."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow

from foundry_ext.data.sources import documents
from foundry_ext.errors import DataError

_BLOCK = 1 << 20  # characters
# Not by suffix: browsers unpack a download and leave `.gz` on its name.
_COMPRESSION_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # these codecs consume a byte order mark


def compression_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(4)
    return next((name for magic, name in _COMPRESSION_BY_MAGIC.items() if head.startswith(magic)), None)


@contextlib.contextmanager
def decompressed(path: Path, file: BinaryIO | None = None) -> Iterator[BinaryIO]:
    with pyarrow.input_stream(file or path.open("rb"), compression_of(path)) as stream:
        try:
            yield stream
        except OSError as failure:
            if failure.errno:  # the system's, not the decompressor's
                raise
            raise DataError(f"{path} is damaged or cut short ({failure}). Fetch it again.") from None


def read_text(file: BinaryIO, path: Path, declared: str | None, *, by_line: bool = False) -> Iterator[str]:
    """The text in blocks or lines, with every line end as a line feed. `declared` is `dataset.encoding`."""
    encoding, line = _encoding_of(path, declared), 1
    remedy = "Unless the file is binary, set dataset.encoding, for example to cp1252, latin-1 or utf-16-le."
    # Bytes that don't decode become surrogates. A NUL means a binary file, or UTF-16 taken for UTF-8.
    invalid = re.compile("[\udc80-\udcff]" if declared else "[\0\udc80-\udcff]")
    has_mark = encoding in _MARKED
    with decompressed(path, file) as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
        try:
            while block := text.readline(documents.RECORD_LIMIT + 1) if by_line else text.read(_BLOCK):
                if found := invalid.search(block):
                    line += block.count("\n", 0, found.start())
                    byte = ord(found[0]) & 0xFF
                    raise DataError(f"{path}, line {line}: byte 0x{byte:02x} isn't {encoding} text. {remedy}")
                yield block if has_mark else block.removeprefix("\ufeff")  # GB18030 has a mark too
                line, has_mark = line + block.count("\n"), True
        except UnicodeError as failure:
            raise DataError(f"{path}, line {line} or later: {failure}. {remedy}") from None


def _encoding_of(path: Path, declared: str | None) -> str:
    with decompressed(path) as stream:
        head = stream.read(4096)
    if (marked := json.detect_encoding(head)) in _MARKED:
        return marked
    # Without a mark `detect_encoding` goes by the first character, and misreads text that opens with “ or 一.
    for wide in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = head.decode(wide, "replace")
        is_latin = "\0" not in text and 2 * sum(character < "\u0100" for character in text) > len(text)
        if is_latin and (not declared or not declared.startswith("utf") or wide.startswith(declared)):
            return wide
    # One setting serves a whole folder, and a legacy codec would garble its UTF-8 files without an error.
    return declared if declared and (declared.startswith("utf") or not _is_utf8(path)) else "utf-8"


def _is_utf8(path: Path) -> bool:
    """Whether the file is valid UTF-8 and more than ASCII, which text in a legacy encoding hardly ever is."""
    with decompressed(path) as stream, io.TextIOWrapper(stream, "utf-8") as text:
        try:
            return False in {block.isascii() for block in iter(lambda: text.read(_BLOCK), "")}
        except UnicodeDecodeError:
            return False
