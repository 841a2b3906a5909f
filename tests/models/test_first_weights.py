"""No rank draws a weight that another has drawn, or that a checkpoint is about to replace."""

from unittest.mock import patch

import pytest
import torch

from foundry_ext import ComposerHFLlama, train
from foundry_ext.models import weights
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config


def matrices_drawn(config):
    names, draw = [], ComposerHFLlama.initial_weight

    def noting(self, name, shape, generator):
        names.extend([name] * (len(shape) > 1))
        return draw(self, name, shape, generator)

    with (
        patch.object(ComposerHFLlama, "initial_weight", noting),
        patch.object(weights, "_WORTH_SENDING", 100),
    ):
        train(config)
    return names


@pytest.mark.slow
def test_ranks_share_the_drawing_and_a_resume_draws_nothing(tmp_path):
    def config(name, steps):
        settings = {"run_dir": str(tmp_path / name), "max_duration": f"{steps}ba"}
        return tiny_config("llama", tmp_path, model__init_device="meta", **settings)

    everything = matrices_drawn(config("alone", 2))
    first, second = run_ranks(matrices_drawn, 2, config("shared", 1))
    assert sorted(first + second) == sorted(everything) and abs(len(first) - len(second)) <= 1
    assert matrices_drawn(config("shared", 2)) == []
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(
            *(step_metrics(tmp_path / name, key) for name in ("shared", "alone")), rtol=1e-5, atol=0
        )
