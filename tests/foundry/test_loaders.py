import json

import numpy as np
import pytest
import torch
import torch.distributed
import transformers
from streaming import MDSWriter

from foundry_ext import train
from foundry_ext.config import parse_config
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_dataloader
from tests.support.chats import turns, write_records
from tests.support.processes import run_ranks
from tests.support.runs import FAMILIES, read_metrics, step_metrics, tiny_config
from tests.support.texts import EOS
from tests.support.tokenizers import tiny_tokenizer

PAIRS = [(f"say {count}:", "ab" * count) for count in range(1, 9)]


def finetuning(folder):
    (folder / "pairs").mkdir()
    lines = (json.dumps({"prompt": prompt, "response": response}) for prompt, response in PAIRS)
    (folder / "pairs" / "train.jsonl").write_text("\n".join(lines))
    dataset = {
        "hf_name": str(folder / "pairs"),
        "split": "train",
        "safe_load": False,  # which only Foundry's loader has
        "max_seq_len": 32,
        "shuffle": False,
        "hf_kwargs": {"cache_dir": str(folder / "hf")},
    }
    return {"name": "finetuning", "dataset": dataset}


def streamed_text(folder, **settings):
    with MDSWriter(out=str(folder / "mds"), columns={"tokens": "ndarray:int32"}) as writer:
        for row in range(8):
            writer.write({"tokens": np.array([10 + row, EOS, 5, 6], np.int32)})
    return {"name": "text", "dataset": {"local": str(folder / "mds"), "max_seq_len": 4, **settings}}


def plain_loss(folder, family):
    """The mean over all the pairs' response tokens, one unpadded pair at a time in plain transformers."""
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    model, tokenizer = kind.from_pretrained(folder, attn_implementation="eager"), tiny_tokenizer()
    total = count = 0
    for pair in PAIRS:
        prompt, response = (tokenizer(text).input_ids for text in pair)
        response.append(EOS)
        ids, labels = (
            (prompt, response) if family == "t5" else (prompt + response, [-100] * len(prompt) + response)
        )
        total += model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * len(
            response
        )
        count += len(response)
    return total / count


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_finetuning_reports_the_loss_of_plain_transformers(tmp_path, family):
    loader = finetuning(tmp_path)
    config = tiny_config(
        family,
        tmp_path,
        train_loader=loader,
        eval_loader=loader,
        max_duration="1ba",
        device_train_microbatch_size=2,
        optimizer__lr=1e-12,
        model__z_loss=0,
        model__config_overrides={"dropout_rate": 0} if family == "t5" else {},
    )
    train(config)
    expected = pytest.approx([plain_loss(tmp_path / "run" / "hf", family)], abs=1e-4)
    assert step_metrics(tmp_path / "run", "loss") == expected
    assert step_metrics(tmp_path / "run", "cross_entropy") == expected
    evaluations = [record for record in read_metrics(tmp_path / "run") if "eval_cross_entropy" in record]
    assert [evaluations[-1]["eval_cross_entropy"]] == expected


@pytest.mark.slow
def test_t5s_first_label_is_counted_and_local_pairs_need_no_network(tmp_path, datasets_online):
    spec = build_dataloader(finetuning(tmp_path), tiny_tokenizer(), LoaderContext(8, is_encoder_decoder=True))
    (batch,) = spec.dataloader
    assert spec.get_num_tokens_in_batch(batch, "loss_generating") == sum(len(pair[1]) + 1 for pair in PAIRS)


@pytest.mark.slow
def test_finetuning_takes_the_tokenizers_eos_token_id_and_no_other(tmp_path):
    loader = finetuning(tmp_path)
    loader["dataset"]["eos_token_id"] = 1
    parsed = parse_config(tiny_config("llama", tmp_path, train_loader=loader)).train_loader
    assert len(build_dataloader(parsed, tiny_tokenizer(), LoaderContext(8)).dataloader) == 1
    loader["dataset"]["eos_token_id"] = 2
    with pytest.raises(ConfigError, match=r"tokenizer\.kwargs\.eos_token"):
        build_dataloader(loader, tiny_tokenizer(), LoaderContext(8))


@pytest.mark.slow
def test_text_over_shards_is_foundrys_and_can_mask_documents(tmp_path):
    spec = build_dataloader(streamed_text(tmp_path, mask_documents=True), tiny_tokenizer(), LoaderContext(8))
    assert type(spec.dataloader.dataset).__name__ == "StreamingTextDataset"
    (batch,) = spec.dataloader
    assert batch["sequence_id"].tolist() == [[0, 0, 1, 1]] * 8
    assert spec.get_num_tokens_in_batch(batch, "loss_generating") == 8 * 2


def rows_as_a_pipeline_stage(loaders):
    torch.distributed.init_process_group("gloo")
    context = LoaderContext(4, data_rank=torch.distributed.get_rank() % 2, data_size=2)
    built = [build_dataloader(loader, tiny_tokenizer(), context).dataloader for loader in loaders]
    return [{tuple(row.tolist()) for batch in loader for row in batch["input_ids"]} for loader in built]


@pytest.mark.slow
def test_ranks_that_split_a_model_read_the_same_rows_even_when_not_neighbours(tmp_path):
    results = run_ranks(rows_as_a_pipeline_stage, 4, [finetuning(tmp_path), streamed_text(tmp_path)])
    for rows in zip(*results, strict=True):
        assert rows[0] == rows[2] and rows[1] == rows[3]
        assert len(rows[0]) == len(rows[1]) == 4 and not rows[0] & rows[1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "finetunning"}, "Did you mean 'finetuning'"),
        ({"name": "text", "dataset": {"local": "a", "eval_fraction": 0.1}}, "eval_fraction doesn't apply"),
        ({"name": "finetuning", "dataset": {"local": "a", "decoder_only_format": False}}, "must be true"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(ConfigError, match=message):
        build_dataloader(config, tiny_tokenizer(), LoaderContext(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("t5", {"train_loader__mixture_of_denoisers": {"preset": "ul2"}}),
        ("llama", {"train_loader__dataset__mask_documents": True}),
        (
            "llama",
            {"train_loader__name": "text_denoising", "train_loader__mixture_of_denoisers__preset": "ul2"},
        ),
        (
            "gemma",
            {
                "train_loader__name": "text_denoising",
                "train_loader__mixture_of_denoisers": {"preset": "ul2", "decoder_only_format": True},
            },
        ),
    ],
)
def test_each_objective_trains_and_is_evaluated_on_held_out_text(tmp_path, family, changes):
    settings = {"max_duration": "6ba", "eval_first": True, "train_loader__dataset__eval_fraction": 0.1}
    train(tiny_config(family, tmp_path, **settings, **changes))
    losses = [
        each["eval_cross_entropy"] for each in read_metrics(tmp_path / "run") if "eval_accuracy" in each
    ]
    assert losses[-1] < losses[0] - 0.1


def over_one_file(folder, records, tokenizer, context, **settings):
    dataset = {"hf_name": str(write_records(folder / "a.jsonl", records)), "max_seq_len": 128, **settings}
    dataset["safe_load"] = False
    config = {"name": "finetuning", "dataset": dataset | {"hf_kwargs": {"cache_dir": str(folder / "hf")}}}
    return build_dataloader(config, tokenizer, context).dataloader


@pytest.mark.slow
def test_trimming_keeps_t5s_prompt_when_the_tokenizer_pads_on_the_left(tmp_path):
    tokenizer, context = tiny_tokenizer(), LoaderContext(2, is_encoder_decoder=True)
    tokenizer.padding_side = "left"
    records = [{"prompt": "seven..", "response": "b"}] * 6
    loader = over_one_file(tmp_path, records, tokenizer, context, allow_pad_trimming=True)
    assert [int(batch["attention_mask"].sum()) for batch in loader] == [14] * 3
    assert tokenizer.padding_side == "left"


@pytest.mark.slow
@pytest.mark.parametrize("is_train", [True, False])
def test_packing_and_unscored_turns_lose_nothing_in_silence(tmp_path, is_train):
    records, context = [{"messages": turns("a", "b", "c", "d")}] * 24, LoaderContext(2, is_train=is_train)
    with pytest.warns(UserWarning) as caught:
        loader = over_one_file(tmp_path, records, tiny_tokenizer(), context, packing_ratio=4, max_seq_len=256)
    delivered = sum(int((batch["sequence_id"].amax(1) + 1).sum()) for batch in loader)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "24 conversations have several assistant turns" in messages
    assert f"first 24 examples hold only {delivered} of them" in messages if is_train else delivered == 24
