"""`keep_best`, `patience`, and runs that stop early."""

import logging
import math
import signal

import pytest
import torch
from composer.core import Callback
from safetensors.torch import load_file

from foundry_ext import train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.errors import CheckpointError, ConfigError
from tests.support.checkpoints import names_in
from tests.support.configs import VALID, mistakes
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, step_metrics, tiny_config


@pytest.fixture(autouse=True)
def no_picture(monkeypatch):
    monkeypatch.setattr("foundry_ext.training.report.draw", lambda *arguments: None)


def config_in(folder, name="run", **changes):
    settings = {
        "run_dir": str(folder / name),
        "model__config_overrides": {"num_hidden_layers": 2},
        "train_loader__dataset__eval_fraction": 0.1,
        "eval_interval": "1ba",
        "eval_subset_num_batches": 1,
        "max_duration": "8ba",
        "keep_best": "eval_cross_entropy",
        "save_num_checkpoints_to_keep": 1,
    }
    return tiny_config("llama", folder, **settings | changes)


class Scripted(Callback):
    """Dictates each step's held-out loss, and keeps the embedding that it had."""

    def __init__(self, losses, signal_at=None):
        self.losses, self.signal_at, self.embeddings = losses, signal_at, {}

    def eval_start(self, state, logger):
        if state.timestamp.batch == self.signal_at:
            signal.raise_signal(signal.SIGTERM)

    def eval_end(self, state, logger):
        step = int(state.timestamp.batch)
        state.eval_metric_values["LanguageCrossEntropy"] = torch.tensor(float(self.losses[step]))
        self.embeddings[step] = state.model.hf_model.get_input_embeddings().weight.detach().clone()


def follow(config, script):
    return train_with(config, build_metrics_processor_fn=lambda config: script)


def embedding_in(folder):
    return load_file(folder / "model.safetensors")["model.embed_tokens.weight"]


def saved_steps(run):
    return sorted(int(name.rpartition("ba")[2]) for name in names_in(run / "checkpoints") if "ba" in name)


def test_the_best_step_outlives_rotation_a_signal_and_a_stop_that_is_remembered(tmp_path, caplog):
    caplog.set_level(logging.INFO, "foundry_ext")
    config, run = config_in(tmp_path, patience=2, save_interval="1ba"), tmp_path / "run"
    script = Scripted([None, 5, 3, 4, 2, math.nan, 2, 2.5, 3], signal_at=4)
    with pytest.raises(SystemExit):  # Step 4 is saved before its evaluation ends.
        follow(config, script)
    for _ in range(2):
        caplog.clear()
        follow(config, script)
        assert "stopped at step 6, because eval_cross_entropy has not improved in 2" in caplog.text
        assert step_metrics(run, "step") == [1, 2, 3, 4, 5, 6]
        assert saved_steps(run) == [4, 6]
        assert torch.equal(embedding_in(run / "hf"), script.embeddings[4])
    assert torch.equal(embedding_in(export(run, tmp_path / "out")), script.embeddings[4])

    follow(config | {"patience": 9, "save_folder": str(tmp_path / "moved")}, script)
    assert step_metrics(run, "step")[-1] == 8
    assert torch.equal(embedding_in(run / "hf"), script.embeddings[4])
    (run / "checkpoints").rename(run / "gone")
    with pytest.raises(CheckpointError, match="step 4, is no longer in"):
        follow(config | {"patience": 9, "save_folder": str(tmp_path / "moved")}, script)


@pytest.mark.parametrize(("direction", "best"), [("lower", 0), ("higher", 3)])
def test_the_evaluations_before_and_after_training_count(direction, best, tmp_path):
    settings = {"eval_first": True, "eval_interval": "2ba", "max_duration": "3ba"}
    saving = {"save_filename": "same-name", "save_num_checkpoints_to_keep": -1}
    config = config_in(tmp_path, keep_best_direction=direction, **settings, **saving)
    script = Scripted([1, None, 2, 3])
    for _ in range(2):
        follow(config, script)
        assert torch.equal(embedding_in(tmp_path / "run/hf"), script.embeddings[best])


class SpikesOnce(Scripted):
    """Step 5 blows up. The evaluations that follow the rollback are all poor."""

    def after_loss(self, state, logger):
        if state.timestamp.batch == 4 and self.losses[4] < 9:
            state.loss["total"] = state.loss["total"] * 100
            self.losses = [9] * 7


@pytest.mark.filterwarnings("ignore:Step .* is a spike")
def test_a_rollback_returns_to_the_best_of_the_steps_that_stay(tmp_path):
    script = SpikesOnce([None, 5, 3, 4, 1])
    follow(config_in(tmp_path, loss_spikes="rollback", max_duration="6ba"), script)
    assert any(record.get("spike") == "rollback" for record in read_metrics(tmp_path / "run"))
    held_out = {
        line["step"]: line["eval_cross_entropy"]
        for line in read_metrics(tmp_path / "run")
        if "lr" not in line
    }
    assert held_out[4] == 9
    assert torch.equal(embedding_in(tmp_path / "run/hf"), script.embeddings[min(held_out, key=held_out.get)])


def on_layouts(folder, layouts):
    for axis in layouts:
        train(config_in(folder, axis, keep_best_direction="higher", patience=1, parallelism={axis: 2}))


@pytest.mark.slow
def test_every_layout_stops_and_exports_alike(tmp_path):
    layouts = ["shard", "pipeline"]
    train(config_in(tmp_path, "one-step", keep_best=None, max_duration="1ba"))
    run_ranks(on_layouts, 2, tmp_path, layouts)
    expected = load_file(tmp_path / "one-step/hf/model.safetensors")
    for name in layouts:
        assert step_metrics(tmp_path / name, "step") == [1, 2]
        torch.testing.assert_close(
            load_file(tmp_path / name / "hf/model.safetensors"), expected, atol=1e-4, rtol=0
        )


def test_composers_stopper_takes_our_names_and_its_stop_is_remembered(tmp_path, caplog):
    caplog.set_level(logging.INFO, "foundry_ext")
    stopper = {"monitor": "eval_cross_entropy", "dataloader_label": "eval", "patience": "1ba", "comp": "gt"}
    for _ in range(2):
        caplog.clear()
        train(config_in(tmp_path, keep_best=None, callbacks={"early_stopper": stopper}))
        assert step_metrics(tmp_path / "run", "step") == [1, 2, 3]
        assert "stopped at step 3, because early_stopper saw no improvement" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keep_best": "eval_acuracy"}, "Did you mean 'eval_accuracy'.*It has eval_accuracy, eval_cross"),
        ({"train_loader__dataset__eval_fraction": 0}, "keep_best needs evaluations"),
        (
            {"callbacks": {"early_stopper": {"monitor": "accuracy", "dataloader_label": "eval"}}},
            "eval has no figure 'accuracy'.*eval_accuracy",
        ),
    ],
)
def test_a_wrong_figure_is_refused_before_training(changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(config_in(tmp_path, **changes))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_settings_that_leave_no_best_are_refused(tmp_path):
    [mistake] = mistakes(tmp_path, VALID, "patience=3")
    assert "Add keep_best" in mistake
    [mistake] = mistakes(tmp_path, VALID, "keep_best=eval_accuracy", "save_num_checkpoints_to_keep=0")
    assert "Remove save_num_checkpoints_to_keep" in mistake
