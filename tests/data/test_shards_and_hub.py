import logging
import os
import signal
import sys

import datasets
import numpy as np
import pytest
from composer.core.engine import sigterm_handler
from streaming import MDSWriter

from foundry_ext.data.sources import hub  # noqa: F401
from foundry_ext.errors import ConfigError, DataError
from tests.support.texts import EOS, FIRST_WORD, PAD, loader_of, numbered, same_rows, stacked, write_jsonl

TEXTS = [numbered(start, start + 50) for start in range(0, 2000, 50)]
T5 = {"is_encoder_decoder": True}


def write_shards(folder, column, kind, values, **settings):
    with MDSWriter(out=str(folder), columns={column: kind}, size_limit=8192, **settings) as writer:
        for value in values:
            writer.write({column: value})
    return str(folder)


def rows_of(**source):
    return stacked(loader_of({**source, "max_seq_len": 32}, **T5))


def cached_ids(**source):
    (part,) = loader_of({**source, "max_seq_len": 4}, 1, **T5).dataset.examples.parts
    return part.tokens.read(0, part.tokens.count).tolist()


@pytest.fixture
def expected(tmp_path):
    return rows_of(path=write_jsonl(tmp_path / "same.jsonl", TEXTS))


def test_raw_shards_give_the_batches_of_the_same_text_in_a_file(tmp_path, expected, no_network, caplog):
    write_shards(tmp_path / "mds" / "train", "text", "str", TEXTS, compression="zstd", hashes=["sha1"])
    stored = sorted(tmp_path.glob("mds/train/*"))
    assert len(stored) > 2
    remote = {"remote": tmp_path / "mds", "split": "train"}
    assert same_rows(rows_of(**remote, validate_hash="sha1"), expected)
    assert not list(tmp_path.glob("token-cache/**/*.mds*")), "our downloads are removed once read"
    assert same_rows(rows_of(**remote, local=tmp_path / "copy", cache_dir=tmp_path / "other"), expected)
    assert sorted(tmp_path.glob("mds/train/*")) == stored
    with caplog.at_level(logging.INFO, "foundry_ext"):
        assert same_rows(rows_of(local=tmp_path / "mds", split="train", predownload=8), expected)
    assert "dataset.predownload isn't needed" in caplog.text


@pytest.mark.parametrize("kind", ["bytes", "ndarray:int32"])
def test_rows_tokenised_to_512_are_cut_anew(tmp_path, kind):
    rows = np.arange(FIRST_WORD, FIRST_WORD + 10 * 512).reshape(10, 512)
    values = [row.tobytes() if kind == "bytes" else row.astype(np.int32) for row in rows]
    dataset = {"local": write_shards(tmp_path / "mds", "tokens", kind, values), "max_seq_len": 512}
    batches = stacked(loader_of(dataset, 3, **T5))
    assert (batches["input_ids"].shape, batches["labels"].shape) == ((9, 512), (9, 114))
    seen = np.concatenate([values.flatten() for values in batches.values()])
    assert sorted(seen[(seen >= FIRST_WORD) & (seen < 20_000)]) == list(
        range(FIRST_WORD, FIRST_WORD + 9 * 568)
    )


def test_tokenised_rows_lose_their_padding_and_foreign_ids_are_refused(tmp_path):
    def shards(name, *rows):
        return write_shards(tmp_path / name, "tokens", "ndarray:int32", np.array(rows, np.int32))

    assert cached_ids(local=shards("padded", [7, 8, EOS, PAD], [9, EOS, PAD, PAD])) == [7, 8, EOS, 9, EOS]
    with pytest.raises(DataError, match=r"from 7 to 50000.*tokenizer that wrote it"):
        cached_ids(local=shards("foreign", [7, 50_000]))


def test_a_remote_that_was_written_again_is_read_again(tmp_path):
    for last in (5, 9):
        remote = write_shards(tmp_path / "mds", "text", "str", [numbered(0, last)], exist_ok=True)
        assert len(cached_ids(remote=remote)) == last + 1


@pytest.mark.parametrize(
    ("weights", "counts"),
    [
        (({}, {}), (100, 300)),
        (({"proportion": 3}, {"proportion": 1}), (300, 100)),
        (({"repeat": 2}, {"choose": 1}), (200, 100)),
    ],
)
def test_streams_are_mixed_by_their_weights_and_epochs_cover_them(tmp_path, weights, counts):
    ids = np.arange(FIRST_WORD, FIRST_WORD + 4 * 800, dtype=np.int32).reshape(4, 800)
    streams = {
        name: {"local": write_shards(tmp_path / name, "tokens", "ndarray:int32", rows), **weight}
        for name, rows, weight in zip("ab", (ids[:1], ids[1:]), weights, strict=True)
    }
    mixture = {"sequence_mask_ratios": 0.25, "truncate_raw_tokens_to": 8}
    loader = loader_of({"streams": streams, "max_seq_len": 16}, 1, mixture=mixture, **T5)
    epochs = [stacked(loader)["input_ids"][:, 0].numpy() for _ in range(3)]
    for starts in epochs:
        assert ((starts < ids[1, 0]).sum(), (starts >= ids[1, 0]).sum()) == counts
    assert set(np.concatenate(epochs)) == set(ids.ravel()[::8])
    shorter = loader_of({"streams": streams, "max_seq_len": 16, "epoch_size": 41}, 1, mixture=mixture, **T5)
    assert len(shorter) == 41


def test_shards_without_their_library_get_the_command_that_adds_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "streaming", None)
    with pytest.raises(ConfigError, match=r"foundry_ext\.install foundry"):
        rows_of(local=tmp_path)


def test_missing_or_damaged_shards_are_named(tmp_path):
    with pytest.raises(DataError, match=r"no index\.json"):
        rows_of(local=tmp_path)
    local = write_shards(tmp_path / "mds", "body", "str", TEXTS)
    with pytest.raises(DataError, match="no field 'text', only 'body'"):
        rows_of(local=local)
    shard = tmp_path / "mds" / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(DataError, match=r"shard\.00001\.mds has \d+ bytes"):
        rows_of(local=local, text_field="body")


def test_hf_datasets_give_the_same_batches_without_a_request(tmp_path, expected, datasets_online):
    kwargs = {"cache_dir": str(tmp_path / "hf")}
    (tmp_path / "set").mkdir()
    file = write_jsonl(tmp_path / "set" / "validation.jsonl", TEXTS)
    assert same_rows(rows_of(hf_name="json", hf_kwargs={**kwargs, "data_files": str(file)}), expected)
    assert same_rows(rows_of(hf_name=file.parent, split="validation", hf_kwargs=kwargs), expected)
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"body": TEXTS})).save_to_disk(f"{tmp_path}/saved")
    assert same_rows(rows_of(hf_name=tmp_path / "saved", text_field="body"), expected)
    with pytest.raises(DataError, match=r"split 'train'.*validation"):
        rows_of(hf_name=file.parent, hf_kwargs=kwargs)


def test_a_forked_worker_does_not_inherit_composers_sigterm_handler():
    before = signal.signal(signal.SIGTERM, sigterm_handler)
    try:
        if not (worker := os.fork()):
            os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
        assert os.waitpid(worker, 0)[1] == 0 and signal.getsignal(signal.SIGTERM) is sigterm_handler
    finally:
        signal.signal(signal.SIGTERM, before)
