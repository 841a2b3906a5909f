"""Turn a file's bytes into blocks of text, whatever its compression, encoding and line ends."""

import codecs
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow

from foundry_ext.errors import DataError

_BLOCK_BYTES = 1 << 20
_COMPRESSION_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def compression_of(file: BinaryIO) -> str | None:
    file.seek(0)
    head = file.read(4)
    file.seek(0)
    return next((name for magic, name in _COMPRESSION_BY_MAGIC.items() if head.startswith(magic)), None)


def byte_blocks(file: BinaryIO, path: Path) -> Iterator[bytes]:
    """The file's content from its start, decompressed."""
    compression = compression_of(file)
    if compression is None:
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
        return
    # Unlike the zstandard package, Arrow notices a stream that was cut short.
    stream = pyarrow.CompressedInputStream(pyarrow.PythonFile(_KeptOpen(file), mode="r"), compression)
    try:
        yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")
    except OSError as failure:
        raise DataError(f"{path} is damaged or cut short ({failure}). Fetch or compress it again.") from None


class _KeptOpen(io.RawIOBase):
    """Arrow closes the file that it reads, and we may read it twice."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)


def text_blocks(file: BinaryIO, path: Path, declared: str | None) -> Iterator[str]:
    """The file's text with every line end as a line feed. `declared` is `dataset.encoding`."""
    encoding = _choose_encoding(file, path, declared)
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    position = 0
    for block in itertools.chain(byte_blocks(file, path), [b""]):
        try:
            text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeError as failure:
            raise _undecodable(path, encoding, failure, position + len(block)) from None
        if declared is None and "\0" in text:
            offset = position + max(block.find("\0".encode(encoding)), 0)
            raise DataError(
                f"{path}: byte {offset} is 0x00, so the file is binary or in an encoding that can't be told "
                "for sure. If it is text, set dataset.encoding, for example to utf-16-le or utf-8."
            )
        yield text if position else text.removeprefix("\ufeff")
        position += len(block)


def _undecodable(path: Path, encoding: str, failure: UnicodeError, end: int) -> DataError:
    fault = f"its start ({failure})"
    if isinstance(failure, UnicodeDecodeError):
        offset = end - len(failure.object) + failure.start
        fault = f"byte {offset} (0x{failure.object[failure.start]:02x})"
    return DataError(
        f"{path}: {fault} is not valid {encoding}. "
        "Set dataset.encoding to the file's encoding, for example cp1252 or latin-1."
    )


def _choose_encoding(file: BinaryIO, path: Path, declared: str | None) -> str:
    head = next(byte_blocks(file, path), b"")[:4096]
    for mark, encoding in _ENCODING_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    wide = _wide_encoding(head)
    if declared is None:
        return wide or "utf-8"
    if declared.startswith("utf"):
        return wide if wide and wide.startswith(declared) else declared
    # One setting serves a whole folder, and a legacy codec would garble its Unicode files without an error.
    return wide or ("utf-8" if _has_only_utf8_sequences(file, path) else declared)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark, where the zero bytes of mostly Latin text leave no doubt."""
    for encoding, width in (("utf-32-le", 4), ("utf-32-be", 4), ("utf-16-le", 2), ("utf-16-be", 2)):
        text = head[: len(head) // width * width].decode(encoding, errors="replace")
        if "\0" not in text and 2 * sum(character < "\u0100" for character in text) > len(text):
            return encoding
    return None


def _has_only_utf8_sequences(file: BinaryIO, path: Path) -> bool:
    """Whether the file goes beyond ASCII and is valid UTF-8 throughout."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    beyond_ascii = False
    try:
        for block in itertools.chain(byte_blocks(file, path), [b""]):
            beyond_ascii |= not decoder.decode(block, final=not block).isascii()
    except UnicodeDecodeError:
        return False
    return beyond_ascii
