"""On GPUs FSDP2 gathers the embedding and the head in 16 bits. Here CPU ranks are made to do the same."""

import pytest
import torch

from foundry_ext import train
from foundry_ext.parallel import fsdp
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config


def train_as_on_gpus(configs):
    apply_to_root, streams = fsdp.FSDP.apply_to_root, set()

    def as_on_a_gpu(self, model):
        self._on_cpu = False
        self._units[0].register_forward_pre_hook(
            lambda _, args: streams.add((args[0].dtype, model.hf_model.lm_head.weight.dtype))
        )
        apply_to_root(self, model)

    fsdp.FSDP.apply_to_root = as_on_a_gpu
    for config in configs:
        train(config)
    return streams


@pytest.mark.slow
def test_the_residual_stream_stays_in_float32_and_the_run_follows_one_device(tmp_path):
    def config(family, name):
        settings = {"precision": "amp_bf16", "max_duration": "2ba", "run_dir": str(tmp_path / family / name)}
        return tiny_config(family, tmp_path, **settings)

    families = ("t5", "gemma")
    streams, _ = run_ranks(train_as_on_gpus, 2, [config(family, "sharded") for family in families])
    assert streams == {(torch.float32, torch.bfloat16)}
    for family in families:
        train(config(family, "alone"))
        for key in ("loss", "grad_norm"):
            expected = step_metrics(tmp_path / family / "alone", key)
            assert step_metrics(tmp_path / family / "sharded", key) == pytest.approx(expected, rel=1e-2)
