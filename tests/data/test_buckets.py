"""Text and the token cache in buckets, which moto serves on loopback."""

import gzip

import pyarrow
import pyarrow.parquet
import pytest

from foundry_ext import storage
from foundry_ext.data.tokens import building
from foundry_ext.errors import DataError
from tests.checkpoint.test_object_store import bucket  # noqa: F401
from tests.support.texts import loader_of, numbered, same_rows, stacked, write_jsonl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_bucket_gives_the_batches_of_a_folder(bucket, scheme, tmp_path, monkeypatch):  # noqa: F811
    for name, value in {
        "GCS_KEY": "dummy",
        "GCS_SECRET": "dummy",
        "STORAGE_EMULATOR_HOST": bucket.endpoint,
    }.items():
        monkeypatch.setenv(name, value)
    (folder := tmp_path / "texts").mkdir()
    write_jsonl(folder / "a.jsonl", [numbered(0, 1500)])
    (folder / "b.txt.gz").write_bytes(gzip.compress(numbered(1500, 3000).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"text": [numbered(3000, 4100)]}), folder / "c.parquet")
    (folder / "README.md").write_text("w1")
    for file in folder.iterdir():
        bucket.client.upload_file(str(file), bucket.name, f"texts/{file.name}")
    bucket.client.put_object(Bucket=bucket.name, Key="texts-2/d.txt", Body=b"w1")
    expected, root = stacked(loader_of({"path": folder, "max_seq_len": 512})), f"{scheme}://{bucket.name}"

    def loader(path, machine):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        return loader_of({"path": f"{root}/{path}", "cache_dir": f"{root}/cache", "max_seq_len": 512})

    reads, read_range = [], storage.read_range
    monkeypatch.setattr(storage, "read_range", lambda *asked: reads.append(asked[0]) or read_range(*asked))
    assert same_rows(stacked(loader("texts", "first")), expected)
    assert reads and not any("/texts/" in location for location in reads), "small files are fetched whole"
    monkeypatch.setattr(building.Builder, "_make", lambda *_: pytest.fail("tokenised again"))
    assert same_rows(stacked(loader("**/[abc].*", "second")), expected)
    assert not list(tmp_path.glob("first/**/*.bin"))
    with pytest.raises(DataError, match="has no files"):
        loader("text", "second")
