"""Read a file as text, whatever its compression, encoding and line ends."""

import bz2
import contextlib
import functools
import io
import json
import lzma
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow
import zstandard

from foundry_ext.data.sources import documents
from foundry_ext.errors import DataError
from foundry_ext.storage import File

_BLOCK = 1 << 20  # characters
# Not by suffix: browsers unpack a download and leave `.gz` on its name.
_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<pzstd>\x50\x2a\x4d\x18)|(?P<xz>\xfd7zXZ)"
    rb"|(?P<bz2>BZh\d(?:1AY&SY|\x17rE8P))"
)
_USUAL_WINDOW, _LONGEST_WINDOW = 1 << 27, 1 << 31  # zstd's; pyarrow takes only the first
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # these codecs consume a byte order mark


@functools.lru_cache(1)
def compression_of(path: File) -> str | None:
    with path.open() as file:
        head = file.read(18)
    kind = found.lastgroup if (found := _COMPRESSION.match(head)) else None
    with contextlib.suppress(zstandard.ZstdError):
        if kind == "zstd" and zstandard.get_frame_parameters(head).window_size > _USUAL_WINDOW:
            return "zstd-long"
    return "zstd" if kind == "pzstd" else kind


@contextlib.contextmanager
def decompressed(path: File, file: BinaryIO | None = None) -> Iterator[BinaryIO]:
    kind = compression_of(path)
    openers: dict[str | None, Any] = {
        None: contextlib.nullcontext,
        "xz": lzma.open,
        "bz2": bz2.open,
        "zstd-long": lambda raw: io.BufferedReader(_LongZstd(raw)),
    }
    opener = openers.get(kind) or functools.partial(pyarrow.input_stream, compression=kind)
    with file or path.open() as raw, opener(raw) as stream:
        try:
            yield stream
        except (OSError, EOFError, lzma.LZMAError, zstandard.ZstdError) as failure:
            if getattr(failure, "errno", None):  # the system's, not the decompressor's
                raise
            raise DataError(f"{path} is damaged or cut short ({failure}). Fetch it again.") from None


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


def read_text(file: BinaryIO, path: File, declared: str | None, *, by_line: bool = False) -> Iterator[str]:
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


def _encoding_of(path: File, declared: str | None) -> str:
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


def _is_utf8(path: File) -> bool:
    """Whether the file is valid UTF-8 and more than ASCII, which text in a legacy encoding hardly ever is."""
    with decompressed(path) as stream, io.TextIOWrapper(stream, "utf-8") as text:
        try:
            return False in {block.isascii() for block in iter(lambda: text.read(_BLOCK), "")}
        except UnicodeDecodeError:
            return False
