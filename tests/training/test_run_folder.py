import json
import random
import tracemalloc

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from foundry_ext import train
from foundry_ext.config import load_config
from foundry_ext.training.run_folder import MetricsFile
from tests.support.runs import FAMILIES, read_metrics, step_metrics, tiny_config
from tests.support.wrappers import assert_tensors_close, make_batch, plain_logits

STEP_KEYS = ["step", "loss", "cross_entropy", "z_loss", "grad_norm", "lr", "tokens", "flops", "step_seconds"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_learns_and_leaves_its_folder(family, tmp_path):
    settings = {"max_duration": "20ba", "optimizer__lr": 1e-2, "eval_interval": "10ba", "eval_first": True}
    config = tiny_config(family, tmp_path, train_loader__dataset__eval_fraction=0.1, **settings)
    wrapper = train(config).state.model.eval()

    records = read_metrics(tmp_path / "run")
    steps, evaluations = [r for r in records if "loss" in r], [r for r in records if "loss" not in r]
    assert [(list(r), r["step"]) for r in steps] == [(STEP_KEYS, step) for step in range(1, 21)]
    assert [(list(r), r["step"]) for r in evaluations] == [
        (["step", "eval_cross_entropy", "eval_accuracy"], step) for step in (0, 10, 20)
    ]
    assert steps[0]["tokens"] == 8 * (32 + 8 if family == "t5" else 32)
    assert evaluations[-1]["eval_cross_entropy"] < steps[0]["loss"] - 2

    auto = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    exported, batch = (
        auto.from_pretrained(tmp_path / "run/hf", attn_implementation="eager"),
        make_batch(wrapper, (14, 14)),
    )
    with torch.no_grad():
        assert_tensors_close({"logits": plain_logits(exported, batch)}, {"logits": wrapper(batch).logits})
    assert len(AutoTokenizer.from_pretrained(tmp_path / "run/hf")) == len(wrapper.tokenizer)


def test_an_unnamed_run_gets_a_folder_whose_config_continues_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(
        tiny_config("llama", tmp_path, run_dir=None, max_duration="2ba", model__use_auth_token="very-secret")
    )
    (folder,) = (tmp_path / "runs").iterdir()
    assert "very-secret" not in (folder / "config.yaml").read_text()
    assert yaml.safe_load((folder / "config.yaml").read_text())["run_name"] == folder.name
    train(load_config(folder / "config.yaml", ["max_duration=3ba"]))
    assert step_metrics(folder, "step") == [1, 2, 3]


def test_several_evaluation_sets_are_labelled(tmp_path):
    config = tiny_config("llama", tmp_path, max_duration="1ba", eval_subset_num_batches=1)
    config["eval_loader"] = [{**config["train_loader"], "label": label} for label in ("news", "code")]
    train(config)
    assert [record.get("label") for record in read_metrics(tmp_path / "run")] == [
        None,
        "eval/news",
        "eval/code",
    ]


def test_a_resume_drops_later_steps_and_half_a_line(tmp_path):
    lines = [json.dumps({"step": step, "loss": 1.0, "lr": 0.1}) for step in (1, 2, 3)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 4, "lo')
    MetricsFile(tmp_path, is_writer=True).rewind(2)
    assert step_metrics(tmp_path, "step") == [1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_a_resume_cuts_the_file_at_any_step_whatever_a_crash_left_at_its_end(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "metrics.jsonl"
    lines = [
        (step, json.dumps({"step": step, key: "x" * rng.choice([1, 50, 40_000])}).encode() + b"\n")
        for step in range(1, 30)
        for key in ("lr", "eval_accuracy")[: rng.randint(1, 2)]
    ]
    whole = b"".join(line for _, line in lines)
    for step in range(31):
        path.write_bytes(rng.choice([whole, whole[:-1], whole + b'{"step": 3', whole + bytes(20_000)]))
        MetricsFile(tmp_path, is_writer=True).rewind(step)
        assert path.read_bytes() == b"".join(line for number, line in lines if number <= step)


def test_a_resume_does_not_read_the_whole_file(tmp_path):
    with (tmp_path / "metrics.jsonl").open("wb") as file:
        file.seek(1 << 28)  # a hole, which takes no disk
        file.write(b'\n{"step": 1, "lr": 1}\n{"step": 2, "lr": 1}\n{"step": 3, "lr": 1}\n')
    tracemalloc.start()
    MetricsFile(tmp_path, is_writer=True).rewind(2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20 and (tmp_path / "metrics.jsonl").stat().st_size == (1 << 28) + 43


def test_a_fresh_start_sets_earlier_metrics_aside(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    MetricsFile(tmp_path, is_writer=True).rewind(None)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.previous.jsonl"]
