import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from foundry_ext.commands.check.preview import decoded_example
from foundry_ext.config.checks import parse_loader
from foundry_ext.data.examples import SingleSource
from foundry_ext.data.loaders import (
    LoaderContext,
    build_dataloader,
    build_text_denoising_dataloader,
    held_out_sections,
)
from foundry_ext.data.randomness import make_key, permute
from foundry_ext.errors import ConfigError, DataError
from tests.support.texts import (
    EOS,
    FIRST_WORD,
    byte_tokenizer,
    loader_of,
    numbered,
    same_rows,
    stacked,
    word_tokenizer,
    write_jsonl,
)

UL2 = {"mixture": {"preset": "ul2"}, "is_encoder_decoder": True}


@pytest.fixture
def dataset(book):
    return {"path": book, "max_seq_len": 64}


def held_out_config(block):
    return held_out_sections(parse_loader(block)).get("eval")


def interleaved(loaders):
    return stacked(batch for step in zip(*loaders, strict=True) for batch in step)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, make_key(1))) == list(range(size))


def test_the_shuffle_mixes_well_and_needs_no_table():
    order = permute(np.arange(5000), 5000, make_key(1))
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05
    assert 10**11 < permute(np.arange(100), 10**12, make_key(1)).mean() < 9 * 10**11


def test_causal_rows_are_the_text_cut_end_to_end(dataset):
    rows = stacked(loader_of({**dataset, "shuffle": False}))
    assert rows.keys() == {"input_ids", "labels"} and rows["labels"].dtype == torch.int64
    assert rows["input_ids"].flatten().tolist() == list(range(FIRST_WORD, FIRST_WORD + 312 * 64))
    assert torch.equal(rows["labels"], rows["input_ids"])


def test_global_batches_are_the_same_for_any_number_of_ranks(dataset):
    alone = loader_of(dataset, 12, **UL2)
    shared = [loader_of(dataset, 4, data_rank=rank, data_size=3, **UL2) for rank in range(3)]
    for _ in range(2):
        assert same_rows(stacked(alone), interleaved(shared))


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_same_batches_over_epochs_and_seeks(dataset, persistent):
    plain = loader_of(dataset, **UL2)
    working = loader_of(dataset, settings={"num_workers": 2, "persistent_workers": persistent}, **UL2)
    assert same_rows(stacked(plain), stacked(working))
    next(iter(plain)), next(iter(working))
    assert same_rows(stacked(plain), stacked(working))
    plain.seek(7, 12), working.seek(7, 12)
    assert same_rows(stacked(plain), stacked(working))


def test_order_and_noise_change_with_the_epoch_and_the_seed_alone(dataset):
    def first_epochs(changes=None, **context):
        loader = loader_of({**dataset, **(changes or {})}, is_encoder_decoder=True, **context)
        return stacked(loader), stacked(loader)

    state = torch.get_rng_state()
    first, second = first_epochs()
    assert torch.equal(torch.get_rng_state(), state)
    assert same_rows(first, first_epochs()[0])
    for other in (second, first_epochs(seed=1)[0], first_epochs({"shuffle_seed": 1})[0]):
        assert (first["input_ids"][:, 0] != other["input_ids"][:, 0]).float().mean() > 0.9
    first, second = first_epochs({"shuffle": False})
    assert torch.equal(first["input_ids"][:, 0], second["input_ids"][:, 0])
    assert (first["labels"] != second["labels"]).any(dim=1).float().mean() > 0.9


def test_a_seek_goes_on_where_another_layout_stopped_without_replaying(dataset, monkeypatch):
    whole = loader_of(dataset, 8, **UL2)
    epochs = [stacked(whole) for _ in range(3)]
    resumed = [loader_of(dataset, 4, data_rank=rank, data_size=2, **UL2) for rank in range(2)]
    made, make_rows = [], SingleSource.rows
    monkeypatch.setattr(SingleSource, "rows", lambda self, *at: made.extend(at[1]) or make_rows(self, *at))
    for loader in resumed:
        loader.seek(1, 40)
    assert same_rows(interleaved(resumed), {name: rows[40:] for name, rows in epochs[1].items()})
    assert min(made) == 40
    assert same_rows(interleaved(resumed), epochs[2])


@pytest.mark.parametrize(("batch_size", "ranks"), [(5, 1), (7, 3), (200, 4)])
def test_evaluation_counts_each_sample_once_with_fixed_noise(dataset, batch_size, ranks):
    expected = stacked(loader_of(dataset, 1, is_train=False, **UL2))
    loaders = [
        loader_of(dataset, batch_size, data_rank=rank, data_size=ranks, is_train=False, seed=5, **UL2)
        for rank in range(ranks)
    ]
    for _ in range(2):
        rows = interleaved(loaders)
        assert len(rows["labels"]) == len(loaders[0]) * batch_size * ranks
        counted = (rows["labels"] != -100).any(dim=1)
        assert same_rows({name: values[counted] for name, values in rows.items()}, expected)


@pytest.mark.parametrize("document_length", [20_000, 700])
def test_the_held_out_split_is_disjoint_and_keeps_documents_whole(tmp_path, document_length):
    texts = [numbered(start, start + document_length) for start in range(0, 19_000, document_length)]
    path = str(write_jsonl(tmp_path / "a.jsonl", texts))
    config = {"name": "text", "dataset": {"path": path, "max_seq_len": 4, "eval_fraction": 0.1}}
    train, held_out = (
        set(stacked(loader_of(block["dataset"], 64, is_train=is_train))["input_ids"].flatten().tolist())
        - {EOS}
        for block, is_train in ((config, True), (held_out_config(config), False))
    )
    assert not train & held_out
    assert len(held_out) / (len(train) + len(held_out)) == pytest.approx(0.1, abs=0.02)
    if len(texts) > 1:
        assert (min(held_out) - FIRST_WORD) % document_length == 0
    assert held_out_config({"name": "text", "dataset": {"path": path}}) is None
    assert held_out_config({"name": "finetuning", "dataset": {"hf_name": "a"}}) is None


def test_the_built_in_corpus_has_a_held_out_split(no_network):
    config, tokenizer = {"name": "text", "dataset": {"path": "builtin:python-docs"}}, byte_tokenizer()
    train, held_out = (
        build_dataloader(block, tokenizer, LoaderContext(1, is_train=False, max_seq_len=4096)).dataloader
        for block in (config, held_out_config(config))
    )
    assert "assert" in tokenizer.decode(next(iter(train))["input_ids"][0])
    assert 0.02 < len(held_out) / len(train) < 0.08


def test_mask_documents_numbers_the_documents_and_no_label_crosses(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["w0 w1", "w2 </s> w3", "w4 w5 w6 w7"])
    config = {"name": "text", "dataset": {"path": str(path), "max_seq_len": 6, "mask_documents": True}}
    config["dataset"]["max_unknown_share"] = 1  # the spelling of </s> is no word here
    spec = build_dataloader(config, word_tokenizer(), LoaderContext(2, is_train=False))
    (batch,) = spec.dataloader
    assert batch["sequence_id"].tolist() == [[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1]]
    assert batch["labels"].tolist() == [[6, 7, EOS, -100, 2, 9], [EOS, -100, 11, 12, 13, EOS]]
    assert [spec.get_num_tokens_in_batch(batch, kind) for kind in ("total", "loss_generating")] == [12, 8]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("\n\n", {}, "the corpus is empty"),
        ("w1 w2", {}, "smaller than one batch of 4: its 3 tokens give 0 examples"),
        (numbered(0, 100), {}, "smaller than one batch of 4: its 101 tokens give 3 examples"),
        (
            numbered(0, 200),
            {"eval_fraction": 0.01, "use_held_out": True},
            "held-out.*Raise dataset.eval_frac",
        ),
    ],
    ids=["empty", "no-example", "no-batch", "held-out"],
)
def test_too_little_text_says_so(tmp_path, text, changes, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        loader_of({"path": tmp_path / "a.txt", "max_seq_len": 32, **changes})


@pytest.mark.parametrize(
    ("changes", "mixture", "message"),
    [
        ({"shufle": True}, {}, "dataset.shufle.*Did you mean 'shuffle'"),
        ({"hf_name": "a"}, {}, "exactly one of"),
        ({"split": "train"}, {}, "`split` applies only"),
        ({"encoding": "base64"}, {}, "not a text encoding"),
        ({"path": "builtin:python"}, {}, "Did you mean 'builtin:python-docs'"),
        ({"eval_fraction": 1}, {}, "eval_fraction.*less than 1"),
        ({"mask_documents": True}, {}, "is for the `text` loader"),
        ({"max_seq_len": None}, {}, "max_seq_len is missing"),
        ({}, {"preset": "ul2", "sequence_mask_ratios": [0.5]}, "not both"),
        ({}, {"preset": "ul2", "weights": [1, 2]}, "7 in all"),
        ({}, {"span_mean_lengths_and_ratios": []}, "no denoiser"),
        ({}, {"span_mean_lengths_and_ratios": [[0.15, 3]]}, "span_mean_lengths_and_ratios"),
        ({}, {"prefix_function": "mine"}, "only be null"),
    ],
)
def test_mistakes_in_the_block_are_named(dataset, changes, mixture, message):
    with pytest.raises(ConfigError, match=message):
        loader_of({**dataset, **changes}, mixture=mixture)


def test_an_encoder_decoder_is_refused_the_text_loader(book):
    config = {"name": "text", "dataset": {"path": str(book), "max_seq_len": 8}}
    with pytest.raises(ConfigError, match="text_denoising"):
        build_dataloader(config, word_tokenizer(), LoaderContext(1, is_encoder_decoder=True))


def test_the_schemas_import_no_torch():
    check = "import sys, foundry_ext.config.loaders; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_foundrys_registry_can_build_the_denoising_loader(book):
    block = {"dataset": {"path": str(book), "max_seq_len": "128"}, "drop_last": True, "num_workers": 0}
    before = copy.deepcopy(block)
    for written in (block, OmegaConf.create(block)):
        spec = build_text_denoising_dataloader(tokenizer=word_tokenizer(), device_batch_size=2, **written)
        batch = next(iter(spec.dataloader))
        assert spec.get_num_tokens_in_batch(batch, "loss_generating") == 2 * 29
        assert spec.get_num_tokens_in_batch(batch, "total") == 2 * (128 + 29)
    assert block == before


def test_a_worker_that_is_started_afresh_is_not_sent_the_tokens(dataset):
    loader = loader_of(dataset)
    first = next(iter(loader))
    pickled = pickle.dumps(loader.dataset)
    assert len(pickled) < 5000
    assert same_rows(next(iter(pickle.loads(pickled))), first)


def test_one_example_is_decoded_without_filling_the_cache(book, token_cache):
    def example(name, is_encoder_decoder=False, **source):
        config = {"name": name, "dataset": source or {"path": str(book)}}
        return decoded_example(
            parse_loader(config), word_tokenizer(), is_encoder_decoder=is_encoder_decoder, max_seq_len=8
        )

    assert example("text") == {"input": numbered(0, 8)}
    assert example("text_denoising", True) == {
        "input": "w0 w1 w2 w3 w4 w5 <extra_id_0> </s>",
        "target": "<extra_id_0> w6 </s>",
    }
    assert example("text_denoising") == {
        "input": "w0 w1 w2 w3 <extra_id_0>",
        "target": "<extra_id_0> w4 </s>",
    }
    assert example("text", hf_name="some/dataset") is None
    assert not token_cache.exists()
