"""Runs of 0.1.0 that a correction has changed since, and runs that keep their sentinels."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.models.sentinels import sentinel_ids
from tests.support.checkpoints import contents, opened

from .corrected import FROZEN, STEPS, STOPPED_AT, train, write_inputs
from .harness import assert_same_metrics, command, metrics

EXPECTED = json.loads((FROZEN / "expected.json").read_text())
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def stored(folder, monkeypatch):
    write_inputs()
    shutil.copytree(FROZEN / "runs", "runs", symlinks=True)
    monkeypatch.setattr("foundry_ext.training.report.draw", lambda *_: None)


@pytest.mark.parametrize(("name", "stored_as"), [("1.10", "1.1"), ("mt5", "mt5")])
def test_a_run_continues_with_its_sentinels_and_does_so_again_from_our_checkpoint(name, stored_as):
    run = Path("runs", stored_as)
    before = (run / "metrics.jsonl").read_text()
    assert [train(name, steps, f"run_name={stored_as}") for steps in (STOPPED_AT + 1, STEPS)] == [0, 0]
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert_same_metrics(metrics(run), EXPECTED[stored_as])


@pytest.mark.parametrize(
    ("name", "change"), [("gemma1", "hidden_act"), ("five", "rope_parameters.rope_theta")]
)
def test_a_corrected_run_names_the_change_and_the_command_that_goes_on(name, change, capsys):
    before = contents(Path("runs", name, "checkpoints", "ep0-ba2"))
    assert train(name, STEPS) != 0
    message = capsys.readouterr().err
    assert f"{change} in the model's config.json was" in message
    words = shlex.split(message.partition("the same command:")[2])
    assert [train(name, steps, *words) for steps in (STOPPED_AT + 1, STEPS)] == [0, 0]

    found, old = metrics(f"runs/{name}-from-2"), EXPECTED[name][STOPPED_AT:]
    assert [(line["step"], line["lr"]) for line in found] == [(line["step"], line["lr"]) for line in old]
    state = opened(f"runs/{name}-from-2").state["optimizers"]["Adafactor"]["state"]
    assert read_box(state["model.norm.weight"]["step"]) == STEPS
    assert contents(Path("runs", name, "checkpoints", "ep0-ba2")) == before


@pytest.mark.parametrize(("name", "pad"), [("gemma1", "null"), ("five", 9)])
def test_an_export_has_the_config_that_gave_the_old_losses(name, pad):
    assert command("export", f"runs/{name}", "as-trained") == 0
    shutil.copy("as-trained/config.json", name)
    uncorrected = f"model.config_overrides.pad_token_id={pad}"
    assert train(name, STEPS, "run_name=next", f"load_path=runs/{name}", uncorrected) == 0
    assert_same_metrics(metrics("runs/next"), EXPECTED[name][STOPPED_AT:])


def test_the_sentinels_follow_the_weights_into_exports_and_new_runs():
    assert command("export", "runs/1.1", "exported") == 0
    assert train("1.10", 1, "run_name=loaded", "load_path=runs/1.1", "load_weights_only=true") == 0
    firsts = [
        sentinel_ids(AutoTokenizer.from_pretrained(at))[0] for at in ("exported", "runs/loaded/hf", "byt5")
    ]
    assert firsts == [259, 259, 258]
