"""Run folders that the second release left when SIGTERM stopped it. The figures are of its unbroken runs."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from foundry_ext import train

from .harness import assert_same_metrics, command, metrics
from .second import FROZEN, RUNS, copy_inputs, exported_logits

EXPECTED = json.loads((FROZEN / "expected.json").read_text())
pytestmark = pytest.mark.parametrize("name", RUNS)


@pytest.fixture
def run(name, folder, monkeypatch):
    copy_inputs(folder)
    monkeypatch.setattr("foundry_ext.training.report.draw", lambda *_: None)
    return shutil.copytree(FROZEN / "runs" / name, Path("runs", name), symlinks=True)


def test_a_run_continues_to_the_same_losses(name, run):
    before = (run / "metrics.jsonl").read_text()
    train(yaml.safe_load((run / "config.yaml").read_text()))
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert_same_metrics(metrics(run), EXPECTED[name]["metrics"])


def test_its_export_computes_the_same_logits(name, run):
    assert command("export", run, "out", "--dtype", "float32") == 0
    assert exported_logits("out") == pytest.approx(EXPECTED[name]["logits"], abs=1e-5)
