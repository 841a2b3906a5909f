"""Every later version must open the checkpoint in format_1/. The figures are those of an unbroken run."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from foundry_ext import train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.config import load_config
from tests.support.runs import step_metrics

RUN = Path(__file__).parent / "format_1"


def test_its_run_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUN, tmp_path / "run"))
    shutil.copytree("checkpoints/ep0-ba2/assets", "tokenizer")
    train(load_config("run.yaml"))
    assert step_metrics(".", "step") == [3, 4]
    assert step_metrics(".", "loss") == pytest.approx([5.958833, 5.826653], abs=1e-5)


def test_it_exports(tmp_path):
    model, report = AutoModelForCausalLM.from_pretrained(export(RUN, tmp_path), output_loading_info=True)
    assert not any(report.values()) and model.num_parameters() == 1660
