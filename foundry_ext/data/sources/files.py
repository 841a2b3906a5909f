"""The documents under `dataset.path`: files, folders, globs and the built-in corpus."""

import hashlib
import io
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from typing import Any, BinaryIO, TypeVar

from foundry_ext import storage
from foundry_ext.config.datasets import PYTHON_DOCS
from foundry_ext.data.sources.decoding import read_text
from foundry_ext.data.sources.documents import Fields, ReportProgress, Source, TextField, file_digest, trimmed
from foundry_ext.data.sources.listing import find_files, format_of, named, suffix_of
from foundry_ext.data.sources.records import csv_records, is_quoted, json_records, table_records
from foundry_ext.errors import DataError
from foundry_ext.storage import File

Item = TypeVar("Item")

_FETCHED_WHOLE = 1 << 22  # bytes; an object in a bucket up to this size costs one request


def _content_of(file: File) -> object:
    # An object's version is a digest of it or is never used again, so it needn't be downloaded.
    return astuple(file) if storage.is_remote(file.location) else file_digest(file)


class FileSource(Source):
    """The files that `patterns` name. `encoding` and `quoted` are the `dataset` keys of those names."""

    def __init__(
        self, patterns: list[str], fields: Fields, encoding: str | None, quoted: bool | None = None
    ) -> None:
        self.name = ", ".join(patterns)
        self.fields, self.encoding, self.quoted = fields, encoding, quoted
        self.settings = [fields.key, encoding, quoted]  # all that the documents depend on, besides the files
        self._files, self.left_out_splits = find_files(patterns)
        self.size = sum(file.size for file in self._files.values())
        if self.size and (empty := [file.location for file in self._files.values() if not file.size]):
            warnings.warn(f"dataset.path: {len(empty):,} file(s) are empty: {named(empty)}.", stacklevel=2)

    def signature(self) -> object:
        return [self.settings, [(target, file.size, file.version) for target, file in self._files.items()]]

    def content_key(self) -> object:
        """Only the cache's format 1 is found by this. It knew no `quoted`."""
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(_content_of, self._files.values()))
        formats = [format_of(file.location) for file in self._files.values()]
        return [*(self.settings[:2] if self.quoted is None else self.settings), formats, digests]

    def units(self) -> list[Source]:
        return [_OneFile(target, file, self) for target, file in self._files.items()]

    def summary(self, stream: str = "") -> str:
        files = named([file.location for file in self._files.values()])
        if self.left_out_splits:
            files += f"; left out as evaluation splits: {named(self.left_out_splits)}"
        return super().summary(stream) + ("" if self.name.endswith(files) else f" ({files})")

    def documents(self, report: ReportProgress) -> Iterator[Any]:
        def report_overall(share: float) -> None:
            report((done + share * unit.size) / max(self.size, 1))

        done = 0
        for unit in self.units():
            yield from unit.documents(report_overall)
            done += unit.size


class _OneFile(Source):
    """A text file is one document. The other formats hold one per record."""

    def __init__(self, target: str, file: File, whole: FileSource) -> None:
        self.name, self.size = file.location, file.size
        self._target, self._file, self._whole = target, file, whole

    def signature(self) -> object:
        return [self._whole.settings, self._target, self.size, self._file.version]

    def content_key(self) -> object:
        is_tsv = suffix_of(self.name) == "tsv"
        return [self._whole.settings, format_of(self.name), is_tsv, _content_of(self._file)]

    def has_changed(self) -> bool:
        return storage.describe(self.name) != self._file

    def documents(self, report: ReportProgress) -> Iterator[Any]:
        def reported(items: Iterable[Item], file: BinaryIO) -> Iterator[Item]:
            for item in items:
                report(file.tell() / max(self.size, 1))
                yield item

        def reopen() -> BinaryIO:
            return io.BytesIO(content) if content else self._file.open()

        def read_lines() -> Iterator[str]:
            return read_text(reopen(), path, encoding, by_line=True)

        fields, encoding, quoted = self._whole.fields, self._whole.encoding, self._whole.quoted
        path, kind = self.name, format_of(self.name)
        content = storage.read(path) if storage.is_remote(path) and self.size <= _FETCHED_WHOLE else None
        with reopen() as file:
            text = reported(read_text(file, path, encoding, by_line=kind == "csv"), file)
            if kind == "text":
                if not isinstance(fields, TextField):
                    raise DataError(f"{path} is plain text, which holds no pairs or conversations.")
                yield trimmed(text)
            elif kind == "json":
                yield from fields.documents(json_records(text, path), f"{path}, line")
            elif kind == "csv":
                quoted = is_quoted(read_lines, path, fields) if quoted is None else quoted
                yield from fields.documents(csv_records(text, path, fields, quoted), f"{path}, line")
            else:
                rows = table_records(file, path, fields, str(kind))
                yield from fields.documents(reported(rows, file), f"{path}, row")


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

    def documents(self, report: ReportProgress) -> Iterator[str]:
        return TextField("text").documents(enumerate(self._texts, 1), f"{self.name}, topic")
