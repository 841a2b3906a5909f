"""Every later version, on every supported torch, must open these checkpoints. Never regenerate them.

Both are step 2 of format_1/run.yaml on two ranks, written under torch 2.7.0 and under torch 2.14.1.
The figures are those of an unbroken run.
"""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from foundry_ext import train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.config import load_config
from tests.support.runs import step_metrics

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("stored", ["format_1", "format_1_torch_2_14"])


def test_its_run_continues(tmp_path, monkeypatch, stored):
    monkeypatch.chdir(shutil.copytree(HERE / stored, tmp_path / "run"))
    shutil.copytree("checkpoints/ep0-ba2/assets", "tokenizer")
    shutil.copy(HERE / "format_1/corpus.txt", ".")
    train(load_config(HERE / "format_1/run.yaml"))
    assert step_metrics(".", "step") == [3, 4]
    assert step_metrics(".", "loss") == pytest.approx([5.958833, 5.826653], abs=1e-5)


def test_it_exports(tmp_path, stored):
    folder = export(HERE / stored, tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and model.num_parameters() == 1660
