"""Read a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import io
import lzma
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow
import zstandard

from foundry_ext.data.sources import documents
from foundry_ext.errors import DataError

_BLOCK = 1 << 20  # characters
# Not by suffix: browsers unpack a download and leave `.gz` on its name.
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)|(?P<xz>\xfd7zXZ)"
    rb"|(?P<bz2>BZh\d(?:1AY&SY|\x17rE8P))"
)
_USUAL_WINDOW, _LONGEST_WINDOW = 1 << 27, 1 << 31  # zstd's; pyarrow takes only the first
_BYTE_ORDER_MARKS = {  # UTF-32's come first, as one starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


@contextlib.contextmanager
def decompressed(file: BinaryIO, name: str) -> Iterator[BinaryIO | io.BufferedIOBase]:
    """The file's content. If it isn't compressed, that is `file` itself."""
    head = file.read(18)
    file.seek(0)
    found = _COMPRESSION.match(head)
    try:
        if not found:
            yield file
        elif found["xz"]:
            yield lzma.LZMAFile(file)  # noqa: SIM115
        elif found["bz2"]:
            yield bz2.BZ2File(file)
        elif _has_long_window(head):
            yield io.BufferedReader(_LongZstd(file))
        else:
            yield pyarrow.input_stream(file, compression=found.lastgroup)
    except (OSError, EOFError, lzma.LZMAError, zstandard.ZstdError) as failure:
        if isinstance(failure, OSError) and failure.errno:  # the system's, not the decompressor's
            raise
        raise DataError(f"{name} is damaged or cut short ({failure}). Fetch it again.") from None


def _has_long_window(head: bytes) -> bool:
    is_zstd = head.startswith(zstandard.FRAME_HEADER)
    return is_zstd and zstandard.get_frame_parameters(head).window_size > _USUAL_WINDOW


class _LongZstd(io.RawIOBase):
    """For `zstd --long`. zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._held = file, io.BytesIO()
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LONGEST_WINDOW)
        self._frame = self._decompressor.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._held.readinto(buffer)):
            if not (data := self._frame.unused_data or self._file.read(io.DEFAULT_BUFFER_SIZE)):
                if self._frame.eof:
                    break
                raise EOFError("it ends inside a frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._held = io.BytesIO(self._frame.decompress(data))
        return count


def read_text(file: BinaryIO, name: str, declared: str | None, *, by_line: bool = False) -> Iterator[str]:
    """The text in blocks or lines, with every line end as a line feed.

    The encoding is the one that a byte order mark names, else `declared` (`dataset.encoding`), else UTF-8.
    """
    remedy = "Unless the file is binary, set dataset.encoding, for example to cp1252, latin-1 or utf-16-le."
    # Bytes that don't decode become surrogates. A NUL means a binary file, or UTF-16 taken for UTF-8.
    invalid = re.compile("[\udc80-\udcff]" if declared else "[\0\udc80-\udcff]")
    with file, decompressed(file, name) as stream:
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        marked = (codec for mark, codec in _BYTE_ORDER_MARKS.items() if buffered.peek(4).startswith(mark))
        encoding = next(marked, declared or "utf-8")
        text, line, is_first = io.TextIOWrapper(buffered, encoding, "surrogateescape"), 1, True
        try:
            while block := text.readline(documents.RECORD_LIMIT + 1) if by_line else text.read(_BLOCK):
                if found := invalid.search(block):
                    line += block.count("\n", 0, found.start())
                    byte = ord(found[0]) & 0xFF
                    raise DataError(f"{name}, line {line}: byte 0x{byte:02x} isn't {encoding} text. {remedy}")
                yield block.removeprefix("\ufeff") if is_first else block
                line, is_first = line + block.count("\n"), False
        except UnicodeError as failure:
            raise DataError(f"{name}, line {line} or later: {failure}. {remedy}") from None
