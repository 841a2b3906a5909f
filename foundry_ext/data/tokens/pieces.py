"""Files of tokens that are checked as they are read, and a source's tokens as ranges of such files.

A piece is a row of 4,096-byte blocks: an 8-byte checksum and then tokens. So a shuffled row costs one read
of a page or two, on disk or in a bucket, and no launch has to read the corpus to trust it.
"""

import bisect
import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from foundry_ext import storage
from foundry_ext.errors import DataError

_BLOCK, _SUM = 4096, 8
PAYLOAD = _BLOCK - _SUM
_SCANNED_AT_ONCE = 1 << 21  # tokens
_PIECES_PROBED, _TOKENS_PROBED = 8, 1 << 17


class DamagedCache(DataError):
    """The damaged part has been forgotten, so the next attempt makes it again."""


@dataclass(frozen=True)
class Piece:
    location: str
    sums: str | None = None  # an entry of format 1 is bare tokens, so its checksums are in a file apart

    @cached_property
    def _seed(self) -> int:
        """Checksums depend on the name and the place, so that a sound but misplaced block fails too."""
        return xxh3_64_intdigest(os.path.basename(self.location).encode()) >> 1

    def checksums(self, data: bytes, first_block: int = 0) -> list[bytes]:
        starts = enumerate(range(0, len(data), PAYLOAD), self._seed + first_block)
        return [xxh3_64_digest(data[start : start + PAYLOAD], seed) for seed, start in starts]

    def write(self, data: bytes) -> None:
        blocks = (
            check + data[n * PAYLOAD : (n + 1) * PAYLOAD] for n, check in enumerate(self.checksums(data))
        )
        storage.write(self.location, b"".join(blocks))

    def read(self, start: int, stop: int) -> bytes | None:
        """These bytes of its tokens, or None if they are damaged or gone. This runs for every row."""
        first, skipped = divmod(start, PAYLOAD)
        end, reach = -(-stop // PAYLOAD), skipped + stop - start
        try:
            if self.sums is None:
                blocks = storage.read_range(self.location, first * _BLOCK, end * _BLOCK)
            else:
                blocks = self._blocks_of_format_1(self.sums, first, end)
        except FileNotFoundError:
            return None
        payloads, seed = [], self._seed + first
        if end - first == 1:  # most rows, which are quicker without the loop
            is_sound = blocks[:_SUM] == xxh3_64_digest(data := blocks[_SUM:], seed)
            return data[skipped:reach] if is_sound and reach <= len(data) else None
        for at in range(0, len(blocks), _BLOCK):
            payloads.append(payload := blocks[at + _SUM : at + _BLOCK])
            if not blocks.startswith(xxh3_64_digest(payload, seed), at):
                return None
            seed += 1
        data = b"".join(payloads)
        return data[skipped:reach] if reach <= len(data) else None

    def _blocks_of_format_1(self, sums: str, first: int, end: int) -> bytes:
        data = storage.read_range(self.location, first * PAYLOAD, end * PAYLOAD)
        checks = storage.read_range(sums, first * _SUM, end * _SUM)
        return b"".join(
            checks[n * _SUM : (n + 1) * _SUM] + data[n * PAYLOAD : (n + 1) * PAYLOAD]
            for n in range(end - first)
        )


Segment = tuple[Piece, int, int]  # tokens from and to


class Tokens:
    """A source's tokens, end to end."""

    def __init__(
        self, segments: list[Segment], dtype: str, digest: str, lost_share: float, note: str
    ) -> None:
        """`note` is the file that lists the segments, and `lost_share` how much of the text is <unk>."""
        self.dtype, self._size, self._note = np.dtype(dtype), np.dtype(dtype).itemsize, note
        self._starts = [0, *itertools.accumulate(stop - start for _, start, stop in segments)]
        # Each segment's piece, what turns a place in the source into one in the piece, and its end.
        self._places = [
            (piece, first - start, end)
            for (piece, first, _), (start, end) in zip(
                segments, itertools.pairwise(self._starts), strict=True
            )
        ]
        self.count, self.digest, self.lost_share = self._starts[-1], digest, lost_share
        self.folder = os.path.dirname(segments[0][0].location)

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.read_bytes(start, stop), self.dtype)

    def read_bytes(self, start: int, stop: int) -> bytes:
        index, size, found = bisect.bisect_right(self._starts, start), self._size, []
        while start < stop:
            piece, shift, end = self._places[index - 1]
            if stop < end:
                end = stop
            if (data := piece.read((start + shift) * size, (end + shift) * size)) is None:
                raise self._forget(piece)
            found.append(data)
            start, index = end, index + 1
        return b"".join(found)

    def scan(self) -> Iterator[np.ndarray]:
        for start in range(0, self.count, _SCANNED_AT_ONCE):
            yield self.read(start, min(start + _SCANNED_AT_ONCE, self.count))

    def probe(self) -> None:
        """Find the likeliest faults before a run starts: deleted files, and ends that were never written."""
        storage.close_files()
        if not storage.is_remote(self.folder):
            for piece in {piece for piece, _, _ in self._places}:
                if not os.path.exists(piece.location):
                    raise self._forget(piece)
        for stop in self._starts[: 0 : -(len(self._places) // _PIECES_PROBED + 1)]:
            self.read(max(stop - _TOKENS_PROBED, 0), stop)

    def _forget(self, piece: Piece) -> DamagedCache:
        for location in (self._note, piece.sums or piece.location):
            with contextlib.suppress(OSError, DataError):
                storage.remove(location)
        return DamagedCache(
            f"The token cache is damaged: {piece.location} is missing or fails its checksum. Nothing was "
            "trained on that part. Run again, and it is tokenised anew."
        )
