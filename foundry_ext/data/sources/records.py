"""Read the text field of each record in a JSON, CSV or Parquet file, without holding the file whole."""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from foundry_ext.data.sources import documents
from foundry_ext.data.sources.decoding import compression_of, decompressed
from foundry_ext.data.sources.documents import Record, find_field, same_name, too_long
from foundry_ext.errors import DataError

# Files that were joined end to end have byte order marks between their records.
_JSON_CONTENT = re.compile(r"[^\s\ufeff\x1e]")
_JSON_PUNCTUATION = {("top", "["): "list", ("list", "]"): "top", ("item", ","): "list", ("item", "]"): "top"}
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ufffe"  # a noncharacter, which no text holds
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_PARQUET_BATCH_BYTES = 1 << 20
_PARQUET_BATCH_ROWS = 256


def json_records(blocks: Iterator[str], path: Path, field: str) -> Iterator[Record]:
    """Objects or strings, one after another or in lists. `json.load` would hold a list whole."""
    decoder = json.JSONDecoder()
    text, start, line, state = "", 0, 1, "top"
    for block in itertools.chain(blocks, [None]):
        text, start = text[start:] + (block or ""), 0
        while found := _JSON_CONTENT.search(text, start):
            line, start = line + text.count("\n", start, found.start()), found.start()
            place = f"{path}, line {line}"
            if (state, found[0]) in _JSON_PUNCTUATION:
                state, start = _JSON_PUNCTUATION[state, found[0]], start + 1
                continue
            if state == "item":
                raise _not_json(place, "expecting ',' or ']'")
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as failure:
                # The next block may complete a string, or a short token such as `-Infinity`.
                if block is None or not (failure.msg.startswith("Unterm") or failure.pos > len(text) - 16):
                    seen = line + text.count("\n", start, failure.pos)
                    raise _not_json(place, f"{failure.msg.removesuffix(' at')} on line {seen}") from None
                break
            except (RecursionError, ValueError):
                raise _not_json(place, "nested too deeply, or a number is too long") from None
            if isinstance(value, dict):
                yield line, value[field if field in value else find_field(value, field, place)]
            elif isinstance(value, str):
                yield line, value
            else:
                raise DataError(f"{place}: expected an object with a '{field}' field. Fix or remove it.")
            line, start = line + text.count("\n", start, end), end
            state = "item" if state == "list" else "top"
        else:
            line, start = line + text.count("\n", start), len(text)
        if len(text) - start > documents.RECORD_LIMIT:
            raise too_long(f"{path}, line {line}")
    if state != "top":
        raise _not_json(f"{path}, line {line}", "the list isn't closed")


def _not_json(place: str, reason: str) -> DataError:
    return DataError(f"{place}: the record is not valid JSON ({reason}). Fix or remove it.")


def csv_records(lines: Iterator[str], path: Path, field: str) -> Iterator[Record]:
    """The rows under a header. `csv.Sniffer` is misled by prose, so the header decides the separator."""
    start, last, size = 1, 0, 0  # the current row's first and last lines, and its characters

    def counted() -> Iterator[str]:
        nonlocal last, size
        for line in lines:
            last, size = last + 1, size + len(line)
            if size > documents.RECORD_LIMIT:
                raise too_long(f"{path}, line {start}")
            yield line

    def merit(separator: str) -> tuple[bool, int]:
        names = [name.strip().strip('"') for name in header.split(separator)]
        return any(same_name(name, field) for name in names), len(names)

    rest = counted()
    if not (header := next((line for line in rest if line.strip(_SEPARATORS + " \n")), "")):
        return
    if declared := _EXCEL_SEPARATOR_LINE.fullmatch(header):
        separator, header = declared[1], next(rest, "")
    else:  # a header of one column wins no separator, so its rows may hold any of them
        separator = max(_NO_SEPARATOR + _SEPARATORS, key=merit)
    spaced = header.count(separator + " ") == header.count(separator) > 0
    rows = csv.reader(
        itertools.chain([header], rest), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    csv.field_size_limit(max(csv.field_size_limit(), documents.RECORD_LIMIT))  # global, so never lowered
    try:
        start, names = last, next(rows, [])
        place = f"{path}, line {start} (the header, which must come first)"
        column = names.index(find_field(names, field, place))
        named = max(index for index, name in enumerate(names) if name.strip()) + 1
        start, size = last + 1, 0
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) < named or any(cell.strip() for cell in row[len(names) :]):
                    raise DataError(
                        f"{path}, line {start}: the row has {len(row)} fields and the header {len(names)}. "
                        f"Put double quotes around text that holds {separator!r} or a line break."
                    )
                yield start, row[column]
            start, size = last + 1, 0
    except csv.Error as failure:
        reason = str(failure).replace(_NO_SEPARATOR, "a line end")
        raise DataError(
            f"{path}, line {start}: the row's quotes don't pair up ({reason}). "
            'Put text that holds " between double quotes, and double the ones inside it.'
        ) from None


def parquet_records(file: BinaryIO, path: Path, field: str) -> Iterator[Record]:
    import pyarrow.parquet  # loads every cloud file system, which other formats needn't wait for

    row = 1
    with tempfile.TemporaryFile() if compression_of(path) else file as plain:
        if plain is not file:  # Parquet is read from its end, which a compressed stream can't seek to
            with decompressed(path) as stream:
                shutil.copyfileobj(stream, plain)
        try:
            table = pyarrow.parquet.ParquetFile(plain, buffer_size=_PARQUET_BATCH_BYTES)
            column = find_field(table.schema_arrow.names, field, str(path))
            for number in range(table.num_row_groups):
                group = table.metadata.row_group(number)
                chunks = map(group.column, range(group.num_columns))
                size = sum(each.total_uncompressed_size for each in chunks if each.path_in_schema == column)
                bytes_per_row = size // max(group.num_rows, 1) + 1
                if bytes_per_row > 4 * documents.RECORD_LIMIT:  # a character takes up to 4 bytes
                    raise too_long(f"{path}, row {row}")
                rows = min(max(_PARQUET_BATCH_BYTES // bytes_per_row, 1), _PARQUET_BATCH_ROWS)
                for batch in table.iter_batches(rows, [number], [column], use_threads=False):
                    yield from enumerate(batch.column(0).to_pylist(), row)
                    row += len(batch)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as failure:
            raise DataError(
                f"{path}, row {row} or soon after: not readable as Parquet ({failure}). Write it again."
            ) from None
