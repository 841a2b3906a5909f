"""A run that 0.1.0 stored goes on as it began, though a new run gets the corrected result."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from foundry_ext.models.sentinels import sentinel_ids

from .corrected import FROZEN, RUNS, STEPS, STOPPED_AT, train, write_inputs
from .harness import assert_same_metrics, command, metrics

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def stored(folder, monkeypatch):
    write_inputs()
    shutil.copytree(FROZEN / "runs", "runs", symlinks=True)
    monkeypatch.setattr("foundry_ext.training.report.draw", lambda *_: None)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_continues_the_run_and_does_so_again_from_our_checkpoint(name):
    run = Path("runs", name.rstrip("0"))
    before = (run / "metrics.jsonl").read_text()
    assert [train(name, steps) for steps in (STOPPED_AT + 1, STEPS)] == [0, 0]
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert_same_metrics(metrics(run), json.loads((FROZEN / "expected.json").read_text())[run.name])


def test_the_sentinels_follow_the_weights_into_exports_and_new_runs():
    assert command("export", "runs/1.1", "exported") == 0
    assert train("1.10", 1, "run_name=loaded", "load_path=runs/1.1", "load_weights_only=true") == 0
    firsts = [
        sentinel_ids(AutoTokenizer.from_pretrained(at))[0] for at in ("exported", "runs/loaded/hf", "byt5")
    ]
    assert firsts == [259, 259, 258]


def test_a_name_is_taken_as_typed_beside_a_run_that_is_not_from_that_release():
    assert [train("gemma1", 1, f"run_name={name}") for name in ("2.1", "2.10")] == [0, 0]
    assert json.loads(Path("runs/2.10/hf/config.json").read_text())["hidden_act"] == "gelu_pytorch_tanh"
