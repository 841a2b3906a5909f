"""A run of 0.1.0 goes on reading what it read, even a file that a new run would leave out."""

import shutil
from pathlib import Path

import pytest
import yaml

from foundry_ext import train
from tests.support.runs import step_metrics

from .harness import FROZEN

pytestmark = pytest.mark.slow


def test_a_run_keeps_a_file_that_is_now_taken_for_metadata(folder):
    def continued(run, path):
        shutil.copytree(FROZEN / "runs/llama-adamw", run, symlinks=True)
        config = yaml.safe_load(Path(run, "config.yaml").read_text())
        config["train_loader"]["dataset"]["path"] = path
        for steps in (4, 5):  # the second time from a checkpoint of today's
            train(config | {"run_dir": run, "max_duration": f"{steps}ba"}).close()
        return step_metrics(run, "loss")

    lines = Path("corpus.jsonl").read_text().splitlines(keepends=True)
    Path("texts").mkdir()
    Path("texts/a.jsonl").write_text("".join(lines[:100]))
    Path("texts/metadata.json").write_text("".join(lines[100:]))
    losses = continued("moved", "texts")
    assert len(losses) == 5 and losses == continued("same", "corpus.jsonl")
