"""Whole runs, with loaders, clipping, optimizers and evaluation, against the same config on one process."""

from collections import Counter

import pytest
import torch
from composer.core import Callback
from safetensors.torch import load_file

from foundry_ext import train
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, tiny_config

pytestmark = pytest.mark.slow

ADAFACTOR = {"optimizer": {"name": "adafactor", "lr": 1e-2}}
MPT = {
    "model": {
        "name": "mpt_causal_lm",
        "d_model": 32,
        "n_heads": 2,
        "n_layers": 2,
        "max_seq_len": 32,
        "vocab_size": 640,
        "attn_config": {"attn_impl": "torch"},
        "loss_fn": "torch_crossentropy",
    }
}
RUNS = {
    "t5": ("t5", ADAFACTOR, {"shard": 2, "tensor": 2}),
    "t5-stages": ("t5", {}, {"shard": 2, "pipeline": 2}),
    "llama": ("llama", ADAFACTOR, {"tensor": 2, "pipeline": 2}),
    "gemma": ("gemma", {"activation_checkpointing": True}, {"replicate": 2, "shard": 2}),
    "gemma-context": ("gemma", {"train_loader__dataset__mask_documents": True}, {"shard": 2, "context": 2}),
    "mpt-shards": ("llama", MPT, {"shard": 4}),
    "mpt-replicas": ("llama", MPT, {"replicate": 4}),
}


class EventCounter(Callback):
    def __init__(self):
        self.counts = Counter()

    def run_event(self, event, state, logger):
        self.counts[event.value] += 1


def train_each(configs):
    """This rank's token count and events, by run."""
    from llmfoundry import registry

    registry.callbacks.register("event_counter", func=EventCounter)
    states = {name: train(config).state for name, config in configs.items()}
    return {
        name: (int(state.timestamp.token), next(c.counts for c in state.callbacks if type(c) is EventCounter))
        for name, state in states.items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")

    def configs(world_size):
        return {
            name: tiny_config(
                family,
                folder,
                run_dir=str(folder / f"{name}-{world_size}"),
                parallelism=parallelism if world_size > 1 else {},
                max_duration="3ba",
                eval_interval="2ba",
                device_eval_batch_size=2,
                train_loader__dataset__eval_fraction=0.1,
                algorithms={"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.1}},
                callbacks={"event_counter": {}},
                **changes,
            )
            for name, (family, changes, parallelism) in RUNS.items()
        }

    return folder, {size: run_ranks(train_each, size, configs(size)) for size in (1, 4)}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_on_four_ranks_follows_one_process(runs, name):
    folder, ranks = runs
    alone, together = (read_metrics(folder / f"{name}-{size}") for size in (1, 4))
    assert sum("eval_cross_entropy" in record for record in alone) == 2
    assert min(record.get("grad_norm", 1) for record in alone) > 0.1, "every step should be clipped"
    for expected, seen in zip(alone, together, strict=True):
        for record in (expected, seen):
            record.pop("step_seconds", None)
        assert seen == pytest.approx(expected, abs=1e-4)
    assert {rank[name][0] for rank in ranks[4]} == {ranks[1][0][name][0]}, "Composer's token count"


def test_every_stage_has_forward_and_backward_events_and_the_last_has_the_loss(runs):
    first, *_, last = (rank["llama"][1] for rank in runs[1][4])
    passes = 3 * 2  # steps, and microbatches for two stages
    for event in ("before_forward", "after_forward", "before_backward", "after_backward"):
        assert first[event] == last[event] == passes
    assert (first["after_loss"], last["after_loss"]) == (0, passes)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_the_final_weights_are_those_of_one_process(runs, name):
    alone, together = (load_file(runs[0] / f"{name}-{size}/hf/model.safetensors") for size in (1, 4))
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)
