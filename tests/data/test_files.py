import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import re
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from foundry_ext.data.sources import decoding, documents
from foundry_ext.data.sources.documents import TextField
from foundry_ext.data.sources.files import FileSource
from foundry_ext.errors import DataError
from tests.support.texts import byte_tokenizer, loader_of, prose, same_rows, stacked

TEXTS = ['A café, "quoted";\nand a second line', "Tab\there | 漢字 🙂", "  indented\n\n[1, 2] {x}", "NA"]


def read(*paths, field="text", encoding=None, **settings):
    source = FileSource(list(map(str, paths)), TextField(field), encoding, **settings)
    return ["".join(document) for document in source.documents(lambda share: None)]


def as_jsonl(texts, field="text", between="\n"):
    return between.join(json.dumps({"id": 1, field: text}, ensure_ascii=False) for text in texts) + "\n"


def as_csv(texts, header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = [(number, text)[-len(header) :] for number, text in enumerate(texts)]
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def as_parquet(texts, field="text", **settings):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), field: texts}), out, **settings)
    return out.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def long_zstd(data):
    """As `zstd --long=31` writes from a pipe."""
    settings = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return stream.compress(data) + stream.flush()


FORMS = {
    "a.jsonl": as_jsonl,
    "blank-lines.ndjson": lambda texts: "\n" + as_jsonl(texts, between="\n \n\n"),
    "joined-with-marks.jsonl": lambda texts: as_jsonl(texts, between="\n\ufeff"),
    "CAPITALS.JSONL": lambda texts: as_jsonl(texts, field="Text"),
    "lines.json": as_jsonl,
    "list.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=2),
    "strings.json": json.dumps,
    "escaped-crlf.json": lambda texts: json.dumps([text.replace("\n", "\r\n") + "\r\n" for text in texts]),
    "a.csv": as_csv,
    "one-column.csv": lambda texts: as_csv(texts, header=("text",), delimiter=";"),
    "semicolons.csv": lambda texts: as_csv(texts, header=("ID", "TEXT "), delimiter=";"),
    "quoted.csv": lambda texts: "\n" + as_csv(texts, quoting=csv.QUOTE_ALL) + ",\n\n",
    "excel.csv": lambda texts: "sep=|\n" + as_csv(texts, delimiter="|"),
    "spaced.csv": lambda texts: re.sub(r'(?m)^("id"|"\d"),', r"\1, ", as_csv(texts, quoting=csv.QUOTE_ALL)),
    "a.tsv": lambda texts: as_csv(texts, delimiter="\t"),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    ".xz": lambda text: lzma.compress(text.encode()),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".zstd": lambda text: long_zstd(text.encode()[:9]) + long_zstd(text.encode()[9:]),
    ".gz": lambda text: gzip.compress(text.encode()[:9]) + gzip.compress(text.encode()[9:]),
    ".zst": lambda text: zstd(text.encode("utf-16")[:9]) + zstd(text.encode("utf-16")[9:]),
}


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("saving", SAVINGS)
def test_every_form_gives_the_same_documents(tmp_path, monkeypatch, saving, block):
    monkeypatch.setattr(decoding, "_BLOCK", block)
    suffix = saving if saving.startswith(".") else ""
    for name, form in FORMS.items():
        (tmp_path / (name + suffix)).write_bytes(SAVINGS[saving](form(TEXTS)))
        assert read(tmp_path / (name + suffix)) == TEXTS, name
    for number, text in enumerate(TEXTS):
        (tmp_path / f"doc{number}.{('txt', 'MD')[number % 2]}{suffix}").write_bytes(
            SAVINGS[saving](f"\n \n{text}\n\n")
        )
    assert read(tmp_path / "doc*") == TEXTS


def test_parquet_plain_or_compressed(tmp_path):
    (tmp_path / "a.parquet").write_bytes(as_parquet(TEXTS, row_group_size=3))
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress(as_parquet([t.encode() for t in TEXTS], "TEXT")))
    assert read(tmp_path) == TEXTS * 2


def test_the_same_documents_give_the_same_batches_without_the_network(tmp_path, no_network):
    texts, tokenizer = [prose(words, words) for words in (1, 2000, 30)], byte_tokenizer()
    (tmp_path / "a.jsonl").write_text(as_jsonl(texts, field="body"))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(as_csv(texts, ("id", "body")).encode("utf-16")))
    (tmp_path / "a.parquet").write_bytes(as_parquet(texts, "body"))
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text + "\n", newline="\r\n")
    loaders = [
        loader_of({"path": tmp_path / name, "text_field": "body", "max_seq_len": 32}, tokenizer=tokenizer)
        for name in ("a.jsonl", "a.csv.gz", "a.parquet", "*.txt")
    ]
    first, *others = map(stacked, loaders)
    assert all(same_rows(first, other) for other in others)
    assert len({loader.fingerprint for loader in loaders}) == 1


def test_folders_are_read_in_name_order_once_and_other_files_are_mentioned(tmp_path):
    for name in ("b/Z.txt", "b/a.txt", "a [1].txt", ".git/x.txt", "b/._a.txt", "cover.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    with pytest.warns(UserWarning, match=r"1 file.*cover\.png"):
        assert read(tmp_path, tmp_path / "a [1].txt") == ["a [1].txt", "b/a.txt", "b/Z.txt"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("bok.txt", "Did you mean 'book.txt'"), ("*.pdf", "only files such as a.pdf"), ("mds", "dataset.local")],
)
def test_a_path_without_text_says_why(tmp_path, name, message):
    (tmp_path / "mds").mkdir()
    for file in ("book.txt", "a.pdf", "mds/index.json", "mds/shard.00000.mds.zstd"):
        (tmp_path / file).touch()
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


def test_an_unsure_encoding_names_the_file_the_line_and_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", 4)
    (tmp_path / "a.txt").write_bytes("the\nold café".encode("latin-1") + b" by the sea")
    (tmp_path / "b.txt").write_bytes("a new café".encode("utf-8-sig"))
    with pytest.raises(DataError, match=r"a\.txt, line 2: byte 0xe9.*dataset\.encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding="iso8859-1") == ["the\nold café by the sea", "a new café"]


def test_unmarked_utf16_that_passes_for_utf8_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes("привет мир".encode("utf-16-le"))
    with pytest.raises(DataError, match=r"line 1: byte 0x00.*dataset\.encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding="utf-16-le") == ["привет мир"]


@pytest.mark.parametrize(
    ("text", "saved_as", "declared"),
    [
        ("“Quoted” from the start", "utf-16-le", "utf-16-le"),
        ("a\0b\0 and a lot more", "utf-8", "utf-8"),
        ("café", "utf-16", "cp1252"),
        ("\ufeff漢字", "gb18030", "gb18030"),
        ("漢字", "iso2022_jp", "iso2022_jp"),
    ],
)
def test_a_byte_order_mark_or_else_the_declared_encoding_decides(tmp_path, text, saved_as, declared):
    (tmp_path / "a.txt").write_bytes(text.encode(saved_as))
    assert read(tmp_path, encoding=declared) == [text.removeprefix("\ufeff")]


def test_compression_is_told_from_the_content(tmp_path):
    (tmp_path / "a.txt").write_bytes(gzip.compress(b"packed"))
    (tmp_path / "b.txt.gz").write_bytes(b"unpacked")
    assert read(tmp_path) == ["packed", "unpacked"]


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"text": "cut\n' + GOOD, "line 3: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"text": "open"\n' + GOOD, "line 2: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"text": "cut', "line 2: .*not valid JSON"),
        ("a.jsonl", GOOD + '{"txt": "a"}', "line 2: .*no field 'text'.*text_field.*Did you mean 'txt'"),
        ("a.jsonl", GOOD + '{"text": 7}', "line 2: .*int"),
        ("a.jsonl", GOOD + '{"text": "\\ud800"}', "line 2: .*not valid Unicode"),
        ("a.jsonl", GOOD + "12", "line 2: expected an object"),
        ("a.jsonl", GOOD + "[" * 100_000, "line 2: .*nested"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: .*','"),
        ("a.json", '[\n"a",\n"b"', "line 3: .*not valid JSON"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,bare, comma\n', "line 4: .*3 fields"),
        ("a.csv", "text,id\nfine,1\nshort\n", "line 3: .*1 fields"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,more\n', "line 3: .*quotes"),
        ("a.csv", "id,body\n1,a\n", "line 1 .*'id', 'body'.*text_field"),
        ("a.csv", "text,text\na,b\n", "line 1 .*several fields"),
        ("a.parquet", as_parquet(["a", "b"])[:-20], "not readable as Parquet"),
        ("a.txt", "odd".encode("utf-16") + b"x", "line 1.*dataset.encoding"),
        ("a.parquet.gz", gzip.compress(as_parquet(["a"]))[:-30], "cut short"),
        ("a.parquet", as_parquet([1, 2]), "row 1: .*int"),
        ("a.txt.xz", lzma.compress(prose(500).encode())[:-30], "cut short"),
        ("a.txt.zst", long_zstd(prose(500).encode())[:-30], "cut short"),
        ("a.arrow", b"no arrow", "not readable as Arrow"),
        ("a.txt.gz", gzip.compress(prose(500).encode())[:-30], "cut short"),
        ("a.txt.zst", zstd(prose(500).encode())[:-30], "cut short"),
    ],
    ids=lambda value: value if value[:2] == "a." else "",
)
def test_a_broken_record_names_its_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_empty_records_are_left_out_with_a_warning(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_jsonl(["a", None, " ", "b"]))
    with pytest.warns(UserWarning, match=r"a\.jsonl, line 2: .* 2 in all"):
        assert read(tmp_path) == ["a", "b"]


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", GOOD + '{"text": "', "x"), ("a.csv", "text\n", "x"), ("a.csv", 'text\n"', "x" * 99 + "\n")],
    ids=["jsonl", "csv-line", "csv-lines"],
)
def test_a_compressed_record_past_the_limit_is_refused_early(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr(documents, "RECORD_LIMIT", 100_000)
    monkeypatch.setattr(decoding, "_BLOCK", 10_000)
    (tmp_path / f"{name}.zst").write_bytes(zstd((start + filler * (10**7 // len(filler))).encode()))

    def refuse():
        with pytest.raises(DataError, match=r"line 2: .*limit of 100,000 characters"):
            read(tmp_path)

    assert peak_bytes(refuse) < 10**6


@pytest.mark.parametrize("length", [1001, 100_000])
def test_a_parquet_record_past_the_limit_is_refused(tmp_path, monkeypatch, length):
    monkeypatch.setattr(documents, "RECORD_LIMIT", 1000)
    (tmp_path / "a.parquet").write_bytes(as_parquet(["a", "x" * length], row_group_size=1))
    with pytest.raises(DataError, match=r"row 2: .*limit"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_a_file_of_one_huge_line_is_never_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(documents, "RECORD_LIMIT", 100_000)
    monkeypatch.setattr(decoding, "_BLOCK", 10_000)
    (tmp_path / name).write_text(json.dumps(["x" * 5000] * 1000))
    sizes = []

    def count():
        for document in FileSource([str(tmp_path)], TextField("text"), None).documents(lambda share: None):
            sizes.append(len(document) if isinstance(document, str) else sum(map(len, document)))

    assert peak_bytes(count) < 500_000
    assert sum(sizes) >= 5_000_000


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_both_arrow_formats(tmp_path, new):
    table = pyarrow.table({"id": range(4), "text": TEXTS})
    with new(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    assert read(tmp_path) == TEXTS


def test_a_tsv_has_one_document_a_row_or_is_called_ambiguous(tmp_path):
    def cells(*texts, **settings):
        (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
        return read(tmp_path, **settings)

    assert cells('"Hello," she said.', '"Open') == ['"Hello," she said.', '"Open']
    with pytest.raises(DataError, match=r"line 3: the quoting is ambiguous.*dataset\.quoted"):
        cells("a", '"Open', 'shut"', "b")
    assert cells('"Open', 'shut"', quoted=False) == ['"Open', 'shut"']
    assert cells('"Open', 'shut"', quoted=True) == ["Open\n1\tshut"]


def test_an_empty_file_among_others_is_mentioned(tmp_path):
    (tmp_path / "a.jsonl").write_text('"a"')
    (tmp_path / "b.jsonl").touch()
    with pytest.warns(UserWarning, match=r"1 file\(s\) are empty: b\.jsonl"):
        assert read(tmp_path) == ["a"]


def test_a_datasets_card_is_left_out(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("foundry_ext"), "propagate", True)
    for name in ("README.md", "LICENSE.txt", "dataset_info.json", "a.jsonl", "cache-0123456789abcdef.arrow"):
        (tmp_path / name).write_text(f'"{name}"')
    with caplog.at_level("INFO", "foundry_ext"):
        assert read(tmp_path) == read(tmp_path / "*") == ["a.jsonl"]
    assert "README.md" in caplog.text
    assert read(tmp_path / "README.md") == ['"README.md"']


@pytest.mark.parametrize(
    ("pattern", "kept", "left_out"),
    [
        ("", ["train.jsonl"], ["test.jsonl", "validation-00000-of-00001.jsonl"]),
        ("*.jsonl", ["latest.jsonl"], ["corpus_dev.jsonl"]),
        ("**/*.jsonl", ["en/train/0.jsonl"], ["en/test/0.jsonl"]),
        ("", ["trainset.jsonl"], ["testset.jsonl", "devData.jsonl", "held-out.jsonl", "holdout.jsonl"]),
        ("", ["wiki.train.txt"], ["wiki.valid.txt"]),
        ("", ["a.txt", "the-acid-test.txt"], ["test.txt", "val/a.txt"]),
        ("test*", ["test-0.jsonl", "test-1.jsonl"], ["train.jsonl"]),
        ("test", ["test/a.jsonl", "test/b.jsonl"], ["test/dev.jsonl"]),
    ],
)
def test_evaluation_splits_are_left_out_unless_named(tmp_path, pattern, kept, left_out):
    for name in kept + left_out:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(f'"{name}"' if name.endswith("l") else name)
    assert read(tmp_path / pattern) == kept
    assert read(tmp_path / pattern, tmp_path / left_out[0]) == [*kept, left_out[0]]


def test_a_run_names_the_splits_that_it_leaves_out_and_never_evaluates_on_the_rest(tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name in ("train", "test"):
        (folder / f"{name}.txt").write_text("w1 w2 " * 50)
    dataset = {"path": folder, "max_seq_len": 4}
    assert "(train.txt; left out as evaluation splits: test.txt), 101 tokens" in loader_of(dataset).summary[0]
    assert len(loader_of({**dataset, "eval_fraction": 0.2, "use_held_out": True}, is_train=False))
    with pytest.raises(DataError, match=r"Name the one to evaluate on, such as .*test\.txt"):
        loader_of(dataset, is_train=False)
