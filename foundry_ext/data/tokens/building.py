"""Tokenise the files of a source that the cache lacks, together with any other process that needs them.

Files are taken in groups: many small ones, or one large one. A group's text is cut into pieces, each made by
whoever locks it first; the others read past it. A finished group gets an index, which says where each file's
tokens are, under both the file's signature and its content. Names follow from content alone, so processes
that can't see one another's locks at worst make a piece twice.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from tqdm import tqdm

from foundry_ext import storage
from foundry_ext.data.sources.documents import Source
from foundry_ext.data.tokens.encoder import Encoder
from foundry_ext.data.tokens.pieces import Piece
from foundry_ext.errors import DataError

FORMAT_VERSION = 2  # raise it if the layout changes, or a source would give other tokens
_PIECE_CHARACTERS = 1 << 24
_GROUP_FILES = 4096
_DIGEST_MODULUS = 2**128 - 15449  # a prime
_BAR_FORMAT = "Tokenising {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"

log = logging.getLogger(__name__)


class Extent(NamedTuple):
    """The tokens that one file has in one piece."""

    piece: str
    start: int
    stop: int
    digest: int
    characters: int
    lost: int  # characters that became <unk>


class _Task(NamedTuple):
    piece: int
    unit: int
    items: list[Any]


def key_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def digest_of(data: bytes) -> int:
    """The data as a number, modulo a prime. Unlike a hash, it can be joined from that of any parts."""
    return int.from_bytes(data) % _DIGEST_MODULUS


def joined_digest(parts: Iterable[tuple[int, int]]) -> int:
    """From each part's digest and its length in bytes."""
    whole = 0
    for digest, length in parts:
        whole = (whole * pow(256, length, _DIGEST_MODULUS) + digest) % _DIGEST_MODULUS
    return whole


@contextlib.contextmanager
def writing(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise DataError(
            f"The token cache in {folder} can't be written ({failure.strerror}). "
            "Make room there, or move it with dataset.cache_dir or FOUNDRY_EXT_CACHE."
        ) from failure


def read_json(location: str) -> Any:
    """None for a file that is absent or damaged, either of which is made anew."""
    try:
        return json.loads(storage.read(location))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


class Catalog:
    """What the indexes in `folder`, which is one encoder's part of the cache, say about each file."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.known: dict[str, tuple[str, list[Extent]]] = {}  # content and extents, by signature or content
        self._names = storage.names_in(folder)
        indexes = (f"{folder}/{name}" for name in self._names if name.endswith(".index"))
        with ThreadPoolExecutor(storage.REQUESTS_AT_ONCE) as pool:
            for index in list(pool.map(read_json, indexes)):
                self.add(index or [])

    def add(self, index: list[Any], pieces: Iterable[str] = ()) -> None:
        """Take in an index, except for files whose pieces are gone. `pieces` are known to be there."""
        self._names.update(pieces)
        for signature, content, listed in index:
            extents = [Extent(*each) for each in listed]
            if all(self._has(extent.piece) for extent in extents):
                self.known[signature] = self.known[content] = (content, extents)

    def _has(self, piece: str) -> bool:
        if piece not in self._names and storage.exists(f"{self.folder}/{piece}"):
            self._names.add(piece)
        return piece in self._names


class Builder:
    """Adds a source to the catalog's folder. `locks` is a folder on this machine."""

    def __init__(self, source: Source, encoder: Encoder, catalog: Catalog, locks: Path) -> None:
        self._name, self._encoder, self._catalog, self._locks = source.name, encoder, catalog, locks
        self._folder, self._known = catalog.folder, catalog.known
        self._units = source.units()
        self._signatures = [key_of(unit.signature()) for unit in self._units]
        self._done_bytes = self._token_count = 0

    @property
    def is_begun(self) -> bool:
        """Whether any of the source's files is cached."""
        return any(signature in self._known for signature in self._signatures)

    def build(self) -> list[Extent]:
        """The extents of the whole source, in order."""
        groups = [group for group in self._groups() if not self._is_done(group)]
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if groups:
            log.info("Tokenising %s into %s", self._name, self._folder)
            total = max(sum(self._units[unit].size for group in groups for unit in group), 1)
            hidden = True if rank else None  # None draws only on a terminal
            self._bar = tqdm(total=total, bar_format=_BAR_FORMAT, disable=hidden, leave=False, miniters=0)
            with self._bar:
                # First this rank's share: its own groups, or its turns at one that it shares.
                turn, first = divmod(rank, len(groups))
                for group in groups[first::ranks]:
                    self._work(group, turn, turns=len(range(first, ranks, len(groups))))
                # Then whatever is left, from the end, which the slower ranks reach last.
                for group in reversed(groups[first:] + groups[:first]):
                    while not self._is_done(group):
                        self._wait_for(self._work(group, 0, turns=1))
        return [extent for signature in self._signatures for extent in self._known[signature][1]]

    def _groups(self) -> Iterator[range]:
        first = size = 0
        for index, unit in enumerate(self._units):
            if index > first and (size + unit.size > _PIECE_CHARACTERS or index - first == _GROUP_FILES):
                yield range(first, index)
                first, size = index, 0
            size += unit.size
        yield range(first, len(self._units))

    def _index_of(self, group: range) -> str:
        return f"{self._folder}/{key_of(self._signatures[group.start : group.stop])}.index"

    def _is_done(self, group: range) -> bool:
        return all(self._signatures[unit] in self._known for unit in group)

    def _work(self, group: range, turn: int, turns: int) -> list[FileLock]:
        """Make every `turns`-th piece, and the index if all are made. Returns the locks that others held."""
        self._catalog.add(read_json(self._index_of(group)) or [])
        if self._is_done(group):
            return []
        contents = {}
        for unit in group:
            known = self._known.get(self._signatures[unit])
            contents[unit] = known[0] if known else key_of(self._units[unit].content_key())
        missing = [unit for unit in group if contents[unit] not in self._known]
        stem = key_of(_PIECE_CHARACTERS, [contents[unit] for unit in missing])
        busy, names = [], []
        for number, tasks in itertools.groupby(self._tasks(missing), lambda task: task.piece):
            names.append(name := f"{stem}-{number}.bin")
            if number % turns == turn and self._extents_in(name) is None:
                lock = FileLock(self._locks / f"{name}.lock")
                if not self._make(name, lock, tasks, missing):
                    busy.append(lock)
        if turns == 1 and len(busy) < len(names):  # waiting is cheaper than reading the group again
            self._wait_for(busy)
        extents = {unit: [] if unit in missing else self._known[contents[unit]][1] for unit in group}
        for name in names:
            if (made := self._extents_in(name)) is None:
                return busy
            for unit, *extent in made:
                extents[missing[unit]].append(Extent(name, *extent))
        index = [(self._signatures[unit], contents[unit], extents[unit]) for unit in group]
        with writing(self._folder):
            storage.write(self._index_of(group), json.dumps(index).encode())
        self._catalog.add(index, names)
        return []

    def _tasks(self, units: list[int]) -> Iterator[_Task]:
        def report(share: float) -> None:
            self._bar.n = min(self._done_bytes + share * source.size, self._bar.total)

        characters = 0
        for number, unit in enumerate(units):
            source = self._units[unit]
            for items, size in self._encoder.tasks(source.documents(report)):
                yield _Task(characters // _PIECE_CHARACTERS, number, items)
                characters += size
            self._done_bytes += source.size

    def _extents_in(self, name: str) -> list[list[int]] | None:
        location = f"{self._folder}/{name}"
        return read_json(f"{location}.json") if storage.exists(location) else None

    def _make(self, name: str, lock: FileLock, tasks: Iterator[_Task], units: list[int]) -> bool:
        """False if another process is at it. The system frees the lock of one that is killed."""
        with writing(self._locks):
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                return False
        with held:
            if self._extents_in(name) is not None:
                return True
            data, extents, size = bytearray(), [], self._encoder.dtype.itemsize
            encoded = self._encoder.encode_tasks(((task.unit, task.items) for task in tasks), self._name)
            for unit, results in itertools.groupby(encoded, lambda result: result[0]):
                start, digests, characters, lost = len(data) // size, [], 0, 0
                for _, result in results:
                    data += (tokens := result.tokens.tobytes())
                    digests.append((digest_of(tokens), len(tokens)))
                    characters, lost = characters + result.characters, lost + result.lost
                    self._token_count += len(result.tokens)
                    self._bar.set_postfix_str(f"{self._token_count:,} tokens", refresh=False)
                    self._bar.update(0)
                extents.append([unit, start, len(data) // size, joined_digest(digests), characters, lost])
            for source in (self._units[units[extent[0]]] for extent in extents):
                if source.has_changed():
                    raise DataError(f"{source.name} changed while it was being read. Run again later.")
            with writing(self._folder):
                Piece(f"{self._folder}/{name}").write(bytes(data))
                storage.write(f"{self._folder}/{name}.json", json.dumps(extents).encode())
        return True

    def _wait_for(self, locks: list[FileLock]) -> None:
        for lock in locks:
            with lock:
                pass
