"""Selective checkpointing changes what is kept, and nothing else."""

import pytest
import torch

from foundry_ext import train
from foundry_ext.parallel.recompute import CheckpointPolicy, _policy
from tests.support.observing import FirstGradients, train_with
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config


def first_gradients(family, folder, **changes):
    observer = FirstGradients()
    config = tiny_config(family, folder, max_duration="1ba", save_interval="0ba", **changes)
    train_with(config, build_metrics_processor_fn=lambda _: observer)
    return observer.gradients


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("t5", {"model__config_overrides": {"dropout_rate": 0.2}}),
        ("gemma", {"precision": "amp_bf16"}),
        pytest.param(
            "t5", {"compile_config": {"backend": "aot_eager", "fullgraph": True}}, marks=pytest.mark.slow
        ),
    ],
)
def test_selective_checkpointing_gives_the_same_gradients(family, changes, tmp_path):
    eager = {key: value for key, value in changes.items() if key != "compile_config"}
    expected = first_gradients(family, tmp_path / "plain", **eager)
    got = first_gradients(family, tmp_path, activation_checkpointing="selective", **changes)
    torch.testing.assert_close(got, expected)


def test_attention_that_draws_its_own_dropout_is_recomputed():
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    assert _policy(None, flash, None, None, None, 0.1) == CheckpointPolicy.PREFER_RECOMPUTE
    assert _policy(None, flash, None, None, None, 0.0, True) == CheckpointPolicy.MUST_SAVE


def train_each(configs):
    for config in configs:
        train(config)


@pytest.mark.slow
def test_selective_checkpointing_keeps_the_results_of_collectives_right(tmp_path):
    def config(name, **changes):
        return tiny_config("llama", tmp_path, run_dir=str(tmp_path / name), max_duration="2ba", **changes)

    layouts = {"tensor": {"tensor": 2}, "context": {"context": 2}}
    selective = {"activation_checkpointing": "selective", "save_interval": "0ba"}
    run_ranks(
        train_each, 2, [config(name, parallelism=sizes, **selective) for name, sizes in layouts.items()]
    )
    train(config("alone"))
    for name in layouts:
        for key in ("loss", "grad_norm"):
            expected = step_metrics(tmp_path / "alone", key)
            assert step_metrics(tmp_path / name, key) == pytest.approx(expected, rel=1e-5)
