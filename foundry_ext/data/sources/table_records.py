"""Read one column of a CSV, TSV or Parquet file."""

import csv
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow
import pyarrow.parquet

from foundry_ext.data.sources import documents
from foundry_ext.data.sources.decoding import byte_blocks, compression_of
from foundry_ext.data.sources.documents import Record, find_field, same_name, too_long
from foundry_ext.errors import DataError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ufffe"  # a noncharacter
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_PARQUET_BATCH_BYTES = 1 << 20
_PARQUET_BATCH_ROWS = 256


def csv_records(blocks: Iterator[str], path: Path, field: str) -> Iterator[Record]:
    """The rows under a header. The header decides the separator, since the text is full of all of them."""
    lines = _Lines(blocks, path)
    header = next((line for line in lines if line.strip(_SEPARATORS + " \n")), None)
    if header is None:
        return
    separator = declared[1] if (declared := _SEPARATOR_LINE.fullmatch(header)) else None
    if separator:
        header = next(lines, "")
    separator = separator or _separator_of(header, field)
    is_spaced = header.count(separator + " ") == header.count(separator) > 0
    rows = csv.reader(
        itertools.chain([header], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    start = lines.count
    # The limit is global and small. It only ever rises, as `_Lines` enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * documents.RECORD_LIMIT))
    try:
        names = next(rows, [])
        column = names.index(
            find_field(names, field, f"{path}, line {start} (the header, which must come first)")
        )
        named = max(index for index, name in enumerate(names) if name.strip()) + 1
        start = lines.begin_record()
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) < named or any(cell.strip() for cell in row[len(names) :]):
                    raise DataError(
                        f"{path}, line {start}: the row has {len(row)} fields and the header {len(names)}. "
                        f"Put double quotes around text that holds {separator!r} or a line break."
                    )
                yield Record(start, row[column])
            start = lines.begin_record()
    except csv.Error as failure:
        reason = str(failure).replace(_NO_SEPARATOR, "a line end")
        raise DataError(
            f"{path}, line {start}: the row's quotes don't pair up ({reason}). "
            'Put text that holds " between double quotes, and double the ones inside it.'
        ) from None


def _separator_of(header: str, field: str) -> str:
    def merit(separator: str) -> tuple[bool, int]:
        names = [name.strip().strip('"') for name in header.split(separator)]
        return any(same_name(name, field) for name in names), len(names)

    # With a single column there is no telling which separator the writer would have quoted.
    return max(_NO_SEPARATOR + _SEPARATORS, key=merit)


class _Lines:
    """Lines with their ends, counted, and refused once those of one record pass the limit."""

    def __init__(self, blocks: Iterator[str], path: Path) -> None:
        self.count = 0
        self._path = path
        self._record_start = 1
        self._record_size = 0
        self._lines = self._split(blocks)

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self.count += 1
        return line

    def begin_record(self) -> int:
        self._record_start, self._record_size = self.count + 1, 0
        return self._record_start

    def _split(self, blocks: Iterator[str]) -> Iterator[str]:
        unfinished: list[str] = []
        for block in blocks:
            *ends, rest = block.split("\n")
            for end in ends:
                yield "".join([*unfinished, self._counted(end + "\n")])
                unfinished = []
            unfinished.append(self._counted(rest))
        if last := "".join(unfinished):
            yield last

    def _counted(self, text: str) -> str:
        self._record_size += len(text)
        if self._record_size > documents.RECORD_LIMIT:
            raise too_long(f"{self._path}, line {self._record_start}")
        return text


def parquet_records(file: BinaryIO, path: Path, field: str) -> Iterator[Record]:
    if compression_of(file):  # Parquet is read from its end, which a compressed stream can't seek to
        with tempfile.TemporaryFile() as plain:
            plain.writelines(byte_blocks(file, path))
            yield from parquet_records(plain, path, field)
        return
    row = 1
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BATCH_BYTES)
        column = find_field(table.schema_arrow.names, field, str(path))
        for group in range(table.num_row_groups):
            rows = _rows_per_batch(table.metadata.row_group(group), column, f"{path}, row {row}")
            for batch in table.iter_batches(rows, [group], [column], use_threads=False):
                for text in batch.column(0).to_pylist():
                    yield Record(row, text)
                    row += 1
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as failure:
        raise DataError(
            f"{path}, row {row} or soon after: not readable as Parquet ({failure}). Fetch or write it again."
        ) from None


def _rows_per_batch(group: pyarrow.parquet.RowGroupMetaData, column: str, place: str) -> int:
    chunks = (group.column(index) for index in range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema == column)
    bytes_per_row = size // max(group.num_rows, 1) + 1
    if bytes_per_row > 4 * documents.RECORD_LIMIT:  # refused before Arrow unpacks it; UTF-8 takes up to 4
        raise too_long(place)
    return min(max(_PARQUET_BATCH_BYTES // bytes_per_row, 1), _PARQUET_BATCH_ROWS)
