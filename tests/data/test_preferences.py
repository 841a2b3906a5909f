"""What `finetuning` gives a subclass: a record's numbers, and its rejected response."""

import csv

import pyarrow
import pyarrow.parquet
import pytest
import torch

from foundry_ext import LoaderContext
from foundry_ext.data.loaders import build_dataloader
from foundry_ext.errors import ConfigError, DataError
from tests.support.chats import chat_tokenizer, write_records
from tests.support.tokenizers import tiny_tokenizer

SCORES = [0.1, -3.0, 2**24, 0.0]
RECORDS = [
    {"prompt": "p" * length, "chosen": "c" * length, "rejected": "r" * (5 - length), "score": score}
    for length, score in enumerate(SCORES, 1)
]
KEYS = ("input_ids", "labels", "attention_mask")


def loader(path, tokenizer, rows=1, context=None, **dataset):
    config = {"name": "finetuning", "dataset": {"path": str(path), **dataset}}
    return build_dataloader(
        config, tokenizer, LoaderContext(rows, is_train=False, **context or {})
    ).dataloader


def first_batch(path, tokenizer=None, **settings):
    return next(iter(loader(path, tokenizer or tiny_tokenizer(), 4, **{"max_seq_len": 64, **settings})))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_kept_fields_come_one_a_row_and_change_no_token(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        write_records(path, RECORDS)
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([RECORDS[0], *(each.values() for each in RECORDS)])
    plain = first_batch(path, response_field="chosen")
    for _ in ("tokenised", "cached"):
        batch = first_batch(path, response_field="chosen", keep_fields=["score"])
        assert torch.equal(batch.pop("score"), torch.tensor(SCORES))
        torch.testing.assert_close(batch, plain)


@pytest.mark.parametrize("is_encoder_decoder", [False, True])
def test_under_packing_each_label_has_its_records_numbers(tmp_path, is_encoder_decoder):
    records = [
        {"prompt": "p" * n, "response": "abcd"[n] * (n + 1), "meta": {"n": n}, "ok": True}
        for n in range(1, 4)
    ]
    write_records(tmp_path / "a.jsonl", records)
    context = {"is_encoder_decoder": is_encoder_decoder}
    batch = first_batch(tmp_path / "a.jsonl", packing=True, keep_fields=["meta.n", "ok"], context=context)
    for n in range(1, 4):
        is_own = batch["labels"] == tiny_tokenizer().convert_tokens_to_ids("abcd"[n])
        assert batch["meta.n"][is_own].tolist() == [n] * (n + 1)
        assert batch["ok"][is_own].tolist() == [1] * (n + 1)


@pytest.mark.parametrize("score", [None, "high", float("nan"), [1], 2**24 + 1])
def test_a_field_that_is_no_number_is_refused(tmp_path, score):
    write_records(tmp_path / "a.jsonl", [RECORDS[0], RECORDS[1] | {"score": score}])
    with pytest.raises(DataError, match=r"line 2: dataset.keep_fields needs a field 'score'"):
        first_batch(tmp_path / "a.jsonl", keep_fields=["score"])


def said(role, text):
    return [{"role": role, "content": text}]


def as_messages(record, repeats_prompt):
    asked = said("user", record["prompt"])
    sides = {
        side: asked * repeats_prompt + said("assistant", record[side]) for side in ("chosen", "rejected")
    }
    return record | sides | {"prompt": asked}


@pytest.mark.parametrize("is_encoder_decoder", [False, True])
@pytest.mark.parametrize("shape", ["text", "messages", "whole conversations"])
def test_each_side_of_a_preference_is_read_as_a_pair_would_be(tmp_path, shape, is_encoder_decoder):
    pairs = RECORDS if shape == "text" else [as_messages(each, False) for each in RECORDS]
    records, own = pairs, {}
    if shape == "whole conversations":  # as UltraFeedback has them
        whole = [as_messages(each, True) | {"prompt": each["prompt"]} for each in RECORDS]
        records, own = [each | {"messages": each["chosen"]} for each in whole], {"preferences": True}
    write_records(tmp_path / "a.jsonl", records)
    write_records(tmp_path / "pairs.jsonl", pairs)
    settings = {"tokenizer": chat_tokenizer(), "context": {"is_encoder_decoder": is_encoder_decoder}}
    batch = first_batch(tmp_path / "a.jsonl", keep_fields=["score"], **own, **settings)
    assert torch.equal(batch["score"], torch.tensor(SCORES))
    for side, prefix in (("chosen", ""), ("rejected", "rejected_")):
        expected = first_batch(tmp_path / "pairs.jsonl", response_field=side, **settings)
        torch.testing.assert_close({key: batch[prefix + key] for key in KEYS}, expected)


def test_a_preference_is_held_out_or_left_out_whole(tmp_path):
    write_records(tmp_path / "a.jsonl", RECORDS)
    held_out = first_batch(tmp_path / "a.jsonl", keep_fields=["score"], eval_fraction=0.25, use_held_out=True)
    assert held_out["score"][0] == SCORES[3] and (held_out["rejected_labels"][1:] == -100).all()
    with pytest.warns(UserWarning, match="left out"):
        assert len(loader(tmp_path / "a.jsonl", tiny_tokenizer(), max_seq_len=3)) == 2


def test_preferences_are_neither_packed_nor_mixed_with_other_records(tmp_path):
    write_records(tmp_path / "a.jsonl", RECORDS)
    with pytest.raises(ConfigError, match="packing"):
        first_batch(tmp_path / "a.jsonl", packing=True)
    write_records(tmp_path / "b.jsonl", [*RECORDS, {"prompt": "p", "response": "r"}])
    with pytest.raises(DataError, match="mixes preferences"):
        first_batch(tmp_path / "b.jsonl")
