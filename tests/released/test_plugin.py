"""plugins/family.py, written against the 0.1.0 manual, still trains as it did."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import foundry_ext

from .cases import plugin
from .harness import assert_same_metrics, metrics, recorded

pytestmark = pytest.mark.usefixtures("folder")
HOOKS = {
    "update_from_config",
    "get_nparams_and_flops",
    "from_model_args",
    "transform_model",
    "initial_weight",
    "hidden_states",
    "loss",
    "build_tokenizer_fn",
    "build_dataloader_fn",
    "parallelize_fn",
    "build_optimizers_fn",
    "build_lr_schedulers_fn",
    "build_loss_fn",
    "build_metrics_processor_fn",
    "step_record:1",
    "step_record:2",
    "step_record:3",
}
# Prints the weights of a block that a rank holds only a part of.
RANK_PROGRAM = """
import json, sys
from torch.distributed.tensor import DTensor
from foundry_ext import train

tensor, pipeline = json.loads(sys.argv[1])
block = train(tensor).state.model.model.model.layers[0]
split = [name for name, weight in block.named_parameters()
         if (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
         < {"self_attn": 64, "mlp": 128}.get(name.split(".")[0], 8)]
train(pipeline)
print(json.dumps(sorted(split)))
"""


def calls(rank):
    return set(Path(f"calls-{rank}.txt").read_text().split())


def test_every_hook_is_called_and_the_losses_are_the_same():
    foundry_ext.train(plugin())
    assert calls(0) == HOOKS
    assert_same_metrics(metrics("runs/plugin"), recorded("plugin"))


@pytest.mark.slow
def test_its_tensor_plan_and_pipelining_fn_work_on_two_ranks():
    configs = [plugin(axis, parallelism={axis: 2}) for axis in ("tensor", "pipeline")]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        "PYTHONPATH": str(Path(foundry_ext.__file__).parents[1]),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "NODE_RANK": "0",
    }
    ranks = []
    try:
        for rank in "01":
            with open(f"output-{rank}.txt", "w") as output:
                words = [sys.executable, "-c", RANK_PROGRAM, json.dumps(configs)]
                environment = {**shared, "RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(words, env=environment, stdout=output))
        assert [each.wait(timeout=300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    split = json.loads(Path("output-1.txt").read_text().splitlines()[-1])
    assert split == [f"self_attn.{letter}_proj.weight" for letter in "koqv"]
    assert "pipelining_fn" in calls(0) & calls(1)
    for config in configs:
        assert_same_metrics(metrics(config["run_dir"]), recorded("plugin"))
