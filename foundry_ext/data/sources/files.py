"""The documents under `dataset.path`: files, folders, globs and the built-in corpus."""

import glob
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeVar

from foundry_ext.config.datasets import PYTHON_DOCS
from foundry_ext.data.sources.decoding import read_text
from foundry_ext.data.sources.documents import (
    Document,
    Fields,
    ReportProgress,
    Source,
    TextField,
    file_digest,
    file_signatures,
    texts_of,
    trimmed,
)
from foundry_ext.data.sources.records import csv_records, json_records, parquet_records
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


class FileSource(Source):
    """A text file is one document. The other formats hold one per record."""

    def __init__(self, patterns: list[str], fields: Fields, encoding: str | None) -> None:
        self.name = ", ".join(patterns)
        self._fields = fields
        self._encoding = encoding
        by_target = {path.resolve(): path for pattern in patterns for path in _find_files(pattern)}
        self._paths = list(by_target.values())

    def signature(self) -> object:
        return [self._fields.key, self._encoding, file_signatures(self._paths)]

    def content_key(self) -> object:
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(file_digest, self._paths))
        return [self._fields.key, self._encoding, list(map(_format_of, self._paths)), digests]

    def documents(self, report: ReportProgress) -> Iterator[Document]:
        done, total = 0, max(sum(path.stat().st_size for path in self._paths), 1)

        def reported(items: Iterable[Item], file: BinaryIO) -> Iterator[Item]:
            for item in items:
                report((done + file.tell()) / total)
                yield item

        for path in self._paths:
            with path.open("rb") as file:
                kind = _format_of(path)
                text = reported(read_text(file, path, self._encoding, by_line=kind == "csv"), file)
                if kind == "text":
                    if not isinstance(self._fields, TextField):
                        raise DataError(f"{path} is plain text, which holds no pairs or conversations.")
                    yield trimmed(text)
                elif kind == "parquet":
                    rows = parquet_records(file, path, self._fields)
                    yield from self._fields.documents(reported(rows, file), f"{path}, row")
                else:
                    rows = (
                        csv_records(text, path, self._fields) if kind == "csv" else json_records(text, path)
                    )
                    yield from self._fields.documents(rows, f"{path}, line")
            done += path.stat().st_size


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
        # Some topics are copies of others, and would put training text into the held-out split.
        self._texts = list(dict.fromkeys(topics[name] for name in sorted(topics)))

    def signature(self) -> object:
        return hashlib.sha256("\0".join(self._texts).encode()).hexdigest()

    def documents(self, report: ReportProgress) -> Iterator[Document]:
        return texts_of(enumerate(self._texts, 1), f"{self.name}, topic")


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
    # Sorted, because the order of a listing differs between file systems.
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
    """The files at or under `path` that aren't hidden. Links are followed, unless they form a loop."""
    if not path.is_dir():
        yield path
    elif (target := path.resolve()) not in ancestors:
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _walk(child, ancestors | {target})
