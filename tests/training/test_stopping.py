"""Runs that end early: for a loader's error, or because a callback sees no more progress."""

import pytest
import torch
from composer.core import DataSpec

from foundry_ext import train
from tests.support.checkpoints import curve, names_in
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config


class Loader:
    """Six batches an epoch. It raises in place of the batch at `fault`."""

    def __init__(self, context, fault):
        self.context, self.fault = context, fault

    def __len__(self):
        return 6

    def __iter__(self):
        for index in range(len(self)):
            if index == self.fault:
                raise OSError("the disk has gone")
            generator = torch.Generator().manual_seed(10 * index + self.context.data_rank)
            tokens = torch.randint(3, 200, (self.context.batch_size, 8), generator=generator)
            yield {"input_ids": tokens, "labels": tokens.clone()}


def error_of_run(config, fault=None, is_train=True):
    """Only the last rank's loader is at fault."""

    def build(section, tokenizer, context):
        is_faulty = context.is_train == is_train and context.data_rank == context.data_size - 1
        return DataSpec(Loader(context, fault if is_faulty else None))

    try:
        train_with(config, build_dataloader_fn=build)
    except Exception as error:
        return str(error)


def one_layer(folder, name, **changes):
    settings = {"run_dir": str(folder / name), "model__config_overrides": {"num_hidden_layers": 1}}
    return tiny_config("llama", folder, **settings, **changes)


def break_and_go_on(folder):
    config = one_layer(folder, "broken")
    error = error_of_run(config, fault=2)
    saved = names_in(folder / "broken/checkpoints")
    assert error_of_run(config) is None and error_of_run(one_layer(folder, "whole")) is None
    return error, saved


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_loaders_error_saves_the_last_finished_step(ranks, tmp_path):
    outcomes = run_ranks(break_and_go_on, ranks, tmp_path) if ranks > 1 else [break_and_go_on(tmp_path)]
    for error, saved in outcomes:
        assert "the disk has gone" in error
        assert "ep0-ba2" in saved
    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")


def test_so_does_an_evaluation_loaders(tmp_path):
    config = one_layer(tmp_path, "run", eval_interval="3ba", spin_dataloaders=False)
    config["eval_loader"] = config["train_loader"]
    assert error_of_run(config, fault=1, is_train=False) == "the disk has gone"
    assert "ep0-ba3" in names_in(tmp_path / "run/checkpoints")


def test_an_error_before_the_first_step_saves_nothing(tmp_path):
    assert error_of_run(one_layer(tmp_path, "run"), fault=0) == "the disk has gone"
    assert not list((tmp_path / "run").glob("checkpoints/ep*"))


@pytest.mark.slow
@pytest.mark.parametrize(("comp", "steps"), [({}, 5), ({"comp": "greater"}, 3)])
def test_early_stopper_lets_a_falling_cross_entropy_fall(comp, steps, tmp_path):
    pytest.importorskip("llmfoundry")
    stopper = {"monitor": "LanguageCrossEntropy", "dataloader_label": "eval", "patience": "1ba", **comp}
    settings = {"max_duration": "5ba", "eval_interval": "1ba", "train_loader__dataset__eval_fraction": 0.1}
    train(one_layer(tmp_path, "run", callbacks={"early_stopper": stopper}, **settings))
    assert len(step_metrics(tmp_path / "run", "step")) == steps
