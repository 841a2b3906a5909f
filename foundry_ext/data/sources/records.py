"""Read the records of a JSON, CSV, Parquet or Arrow file, without holding the file whole."""

import contextlib
import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

import pyarrow

from foundry_ext.data.sources import documents
from foundry_ext.data.sources.decoding import decompressed
from foundry_ext.data.sources.documents import Fields, Record, same_name, too_long
from foundry_ext.data.sources.listing import suffix_of
from foundry_ext.errors import DataError

# Files that were joined end to end have byte order marks between their records.
_JSON_CONTENT = re.compile(r"[^\s\ufeff\x1e]")
# The reader is at the top, in a list before an item, or after an item. These characters move it on.
_JSON_PUNCTUATION = {("top", "["): "list", ("list", "]"): "top", ("item", ","): "list", ("item", "]"): "top"}
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ufffe"  # a noncharacter, which no text holds
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_BATCH_BYTES, _BATCH_ROWS = 1 << 20, 256  # the most of a table that becomes Python objects at once


def json_records(blocks: Iterator[str], path: str) -> Iterator[Record]:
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
            yield line, value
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


def is_quoted(read_lines: Callable[[], Iterator[str]], path: str, fields: Fields) -> bool:
    """Whether double quotes enclose cells. They do in CSV, but many TSV files take them for plain text."""
    header = next((line for line in read_lines() if line.strip()), "")
    is_tsv = "\t" in header or (suffix_of(path) == "tsv" and not set(header) & set(_SEPARATORS))
    if not is_tsv or not any(line.startswith('"') or '\t"' in line for line in read_lines()):
        return True
    rows: dict[bool, int] = {}
    for quoted in (True, False):
        with contextlib.suppress(DataError):
            rows[quoted] = sum(1 for _ in csv_records(read_lines(), path, fields, quoted))
    if len(set(rows.values())) > 1:
        both = zip(*(csv_records(read_lines(), path, fields, quoted) for quoted in rows), strict=False)
        in_step = itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], both)
        line = max((pair[0][0] for pair in in_step), default=1)
        raise DataError(
            f"{path}, line {line}: the quoting is ambiguous. A later line closes a cell's quote, so "
            f"the file has {rows[True]:,} rows if quotes enclose cells and {rows[False]:,} if they are text. "
            "Say which with dataset.quoted: true or false."
        )
    return next(iter(rows), True)


def csv_records(lines: Iterator[str], path: str, fields: Fields, quoted: bool = True) -> Iterator[Record]:
    """The rows under a header. `csv.Sniffer` is misled by prose, so the header decides the separator."""
    start, last, size = 1, 0, 0  # the current row's first and last lines, and its characters

    def counted() -> Iterator[str]:
        nonlocal last, size
        for line in lines:
            last, size = last + 1, size + len(line)
            if size > documents.RECORD_LIMIT:
                raise too_long(f"{path}, line {start}")
            yield line

    def fitness(separator: str) -> tuple[bool, int]:
        names = [name.strip().strip('"') for name in header.split(separator)]
        return any(same_name(name, wanted) for name in names for wanted in fields.likely_names), len(names)

    rest = counted()
    if not (header := next((line for line in rest if line.strip(_SEPARATORS + " \n")), "")):
        return
    if declared := _EXCEL_SEPARATOR_LINE.fullmatch(header):
        separator, header = declared[1], next(rest, "")
    else:  # a header of one column gets no separator, so that its rows may hold commas
        separator = max(_NO_SEPARATOR + _SEPARATORS, key=fitness)
    spaced = header.count(separator + " ") == header.count(separator) > 0
    rows = csv.reader(
        itertools.chain([header], rest),
        delimiter=separator,
        skipinitialspace=spaced,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    csv.field_size_limit(max(csv.field_size_limit(), documents.RECORD_LIMIT))  # global, so never lowered
    try:
        start, names = last, next(rows, [])
        place = f"{path}, line {start} (the header, which must come first)"
        columns = {name: names.index(name) for name in fields.columns(names, place)}
        named = max(index for index, name in enumerate(names) if name.strip()) + 1
        start, size = last + 1, 0
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) < named or any(cell.strip() for cell in row[len(names) :]):
                    raise DataError(
                        f"{path}, line {start}: the row has {len(row)} fields and the header {len(names)}. "
                        f"Put double quotes around text that holds {separator!r} or a line break."
                    )
                yield start, {name: row[column] for name, column in columns.items()}
            start, size = last + 1, 0
    except csv.Error as failure:
        reason = str(failure).replace(_NO_SEPARATOR, "a line end")
        raise DataError(
            f"{path}, line {start}: the row's quotes don't pair up ({reason}). "
            'Put text that holds " between double quotes, and double the ones inside it.'
        ) from None


def table_records(file: BinaryIO, path: str, fields: Fields, kind: str) -> Iterator[Record]:
    """The rows of a file whose `kind` is parquet or arrow."""
    row = 1
    with decompressed(file, path) as stream, contextlib.ExitStack() as stack:
        if stream is not file:  # these formats are read from their end, which needs seeking
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            file.seek(0)
        try:
            for batch in (_parquet_batches if kind == "parquet" else _arrow_batches)(file, path, fields):
                for values in batch.to_pylist():
                    yield row, {name: without_nulls(value) for name, value in values.items()}
                    row += 1
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as failure:
            raise DataError(
                f"{path}, row {row} or soon after: not readable as {kind.title()} ({failure}). "
                "Write it again."
            ) from None


def _parquet_batches(file: BinaryIO, path: str, fields: Fields) -> Iterator[pyarrow.RecordBatch]:
    import pyarrow.parquet  # loads every cloud file system, which other formats needn't wait for

    table = pyarrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES)
    columns, first_row = fields.columns(table.schema_arrow.names, path), 1
    for number in range(table.num_row_groups):
        group, size = table.metadata.row_group(number), 0
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema in columns or chunk.path_in_schema.partition(".")[0] in columns:
                size += chunk.total_uncompressed_size
        bytes_per_row = size // max(group.num_rows, 1) + 1
        if bytes_per_row > 4 * documents.RECORD_LIMIT:  # a character takes up to 4 bytes
            raise too_long(f"{path}, row {first_row}")
        rows = min(max(_BATCH_BYTES // bytes_per_row, 1), _BATCH_ROWS)
        yield from table.iter_batches(rows, [number], columns, use_threads=False)
        first_row += group.num_rows


def _arrow_batches(file: BinaryIO, path: str, fields: Fields) -> Iterator[pyarrow.RecordBatch]:
    """Arrow's stream format, which `datasets` saves, or its file format."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
    columns = fields.columns(reader.schema.names, path)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.select(columns).slice(start, _BATCH_ROWS)


def without_nulls(value: object) -> object:
    """Arrow gives each nested object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
