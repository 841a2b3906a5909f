"""Selective checkpointing changes what is kept, and nothing else."""

import pytest
import torch

from foundry_ext.parallel.recompute import CheckpointPolicy, _policy
from tests.support.observing import FirstGradients, train_with
from tests.support.runs import tiny_config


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
