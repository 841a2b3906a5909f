"""Run folders that the second release left when SIGTERM stopped it. The figures are of its unbroken runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from foundry_ext import train
from foundry_ext.commands.saved_model import open_model
from tests.support.checkpoints import exit_code
from tests.support.processes import run_ranks

from .harness import assert_same_metrics, command, metrics
from .second import FROZEN, RUNS, copy_inputs, exported_logits

EXPECTED = json.loads((FROZEN / "expected.json").read_text())


@pytest.fixture
def run(name, folder, monkeypatch):
    copy_inputs(folder)
    monkeypatch.setattr("foundry_ext.training.report.draw", lambda *_: None)
    return shutil.copytree(FROZEN / "runs" / name, Path("runs", name), symlinks=True)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_continues_to_the_same_losses(name, run):
    before = (run / "metrics.jsonl").read_text()
    train(yaml.safe_load((run / "config.yaml").read_text()))
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert_same_metrics(metrics(run), EXPECTED[name]["metrics"])


@pytest.mark.parametrize("name", RUNS)
def test_its_export_computes_the_same_logits(name, run):
    assert command("export", run, "out", "--dtype", "float32") == 0
    assert exported_logits("out") == pytest.approx(EXPECTED[name]["logits"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral-adafactor"])
def test_two_ranks_each_read_their_own_experts_through_load_path(name, run):
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"run_dir": "next", "load_path": str(run)}
    assert run_ranks(exit_code, 2, config) == [0, 0]
    assert_same_metrics(metrics("next"), [line for line in EXPECTED[name]["metrics"] if line["step"] > 3])


@pytest.mark.parametrize("name", ["qwen2_moe-adamw", "gpt_neox-adamw"])
def test_eval_and_generate_open_the_same_model(name, run):
    with open_model(str(run), trust_remote_code=False) as saved:
        model = saved.build(saved.resolve("cpu", "fp32", to_generate=True)).to("cpu")
    logits = model.model(torch.arange(5, 17)[None]).logits[0, -1, :16]
    assert logits.tolist() == pytest.approx(EXPECTED[name]["logits"], abs=1e-5)
