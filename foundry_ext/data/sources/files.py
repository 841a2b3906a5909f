"""The documents under `dataset.path`: files, folders, globs and the built-in corpus."""

import glob
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from foundry_ext.config.loaders import PYTHON_DOCS
from foundry_ext.data.sources.decoding import text_blocks
from foundry_ext.data.sources.documents import Record, texts_of, trimmed
from foundry_ext.data.sources.json_records import json_records
from foundry_ext.data.sources.source import Document, ReportProgress, Source, file_digest, file_signatures
from foundry_ext.data.sources.table_records import csv_records, parquet_records
from foundry_ext.errors import DataError, nearest_hint

Item = TypeVar("Item")

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_READABLE = ".txt, .md, .jsonl, .json, .csv, .tsv and .parquet, plain or as .gz or .zst"
_RECORD_READERS = {"json": json_records, "csv": csv_records}


class FileSource(Source):
    """A text file is one document. The other formats hold one per record."""

    def __init__(self, patterns: list[str], text_field: str, encoding: str | None) -> None:
        self.name = ", ".join(patterns)
        self._field = text_field
        self._encoding = encoding
        by_target = {path.resolve(): path for pattern in patterns for path in _find_files(pattern)}
        self._paths = list(by_target.values())

    def signature(self) -> Any:
        return [self._field, self._encoding, file_signatures(self._paths)]

    def content_key(self) -> Any:
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(file_digest, self._paths))
        return [self._field, self._encoding, list(map(_format_of, self._paths)), digests]

    def documents(self, report: ReportProgress) -> Iterator[Document]:
        sizes = [path.stat().st_size for path in self._paths]
        done, total = 0, max(sum(sizes), 1)

        def report_position(position: int) -> None:
            report((done + position) / total)

        for path, size in zip(self._paths, sizes, strict=True):
            with path.open("rb") as file:
                yield from self._read(file, path, report_position)
            done += size

    def _read(self, file: BinaryIO, path: Path, report_position: Callable[[int], None]) -> Iterator[Document]:
        def reported(items: Iterable[Item], every: int) -> Iterator[Item]:
            for count, item in enumerate(items):
                if count % every == 0:
                    report_position(file.tell())
                yield item

        kind = _format_of(path)
        if kind == "parquet":
            yield from texts_of(reported(parquet_records(file, path, self._field), 1000), f"{path}, row")
            return
        blocks = reported(text_blocks(file, path, self._encoding), 1)
        if kind in _RECORD_READERS:
            yield from texts_of(_RECORD_READERS[kind](blocks, path, self._field), f"{path}, line")
        else:
            yield trimmed(blocks)


class PythonDocs(Source):
    """The reference topics that ship with the interpreter, for its `help()`."""

    name = PYTHON_DOCS

    def __init__(self) -> None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise DataError(
                f"{PYTHON_DOCS} needs the standard module pydoc_data, which this Python lacks. "
                "Point dataset.path at text of your own."
            ) from None
        # Several topics repeat a section of another. Whole repeats at least stay out of the held-out split.
        self._texts = list(dict.fromkeys(topics[name] for name in sorted(topics)))

    def signature(self) -> Any:
        return hashlib.sha256("\0".join(self._texts).encode()).hexdigest()

    def documents(self, report: ReportProgress) -> Iterator[Document]:
        return texts_of((Record(*entry) for entry in enumerate(self._texts, 1)), f"{self.name}, topic")


def _format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    if name.suffix in _COMPRESSED_SUFFIXES:
        name = Path(name.stem)
    return _FORMAT_BY_SUFFIX.get(name.suffix)


def _find_files(pattern: str) -> list[Path]:
    if "://" in pattern:
        raise DataError(
            f"dataset.path: '{pattern}' is not on this machine. Download it first, "
            "or use dataset.remote for MDS shards and dataset.hf_name for a hub dataset."
        )
    expanded = os.path.expanduser(pattern)
    matches = [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True)
    if not matches:
        parent = Path(expanded).parent
        hint = nearest_hint(Path(expanded).name, os.listdir(parent)) if parent.is_dir() else ""
        raise DataError(f"dataset.path: nothing matches '{pattern}' (looked from {os.getcwd()}).{hint}")
    # Sorted by ourselves, because the order of a listing differs between file systems.
    found = sorted(
        {path for match in matches for path in _walk(Path(match), frozenset())},
        key=lambda path: (str(path).casefold(), str(path)),
    )
    if shard := next((path for path in found if ".mds" in path.suffixes), None):
        raise DataError(f"dataset.path: {shard.parent} holds MDS shards. Name it with dataset.local instead.")
    readable = [path for path in found if _format_of(path)]
    others = [path for path in found if not _format_of(path)]
    if not readable:
        seen = f"only files such as {others[0].name}" if others else "no files"
        raise DataError(f"dataset.path: '{pattern}' has {seen}. The readable kinds are {_READABLE}.")
    if others:
        warnings.warn(
            f"dataset.path: left out {len(others)} file(s) of other kinds, such as {others[0]}. "
            f"The readable kinds are {_READABLE}.",
            stacklevel=2,
        )
    return readable


def _walk(path: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Files at or under `path`, through links but not round a loop of them, without hidden ones."""
    if not path.is_dir():
        yield path
    elif (target := path.resolve()) not in ancestors:
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _walk(child, ancestors | {target})
