"""Muon gives one process's weights on every layout, and orthogonalises each matrix on one device only."""

import os
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from foundry_ext import train
from foundry_ext.optim import muon
from foundry_ext.optim.whole_matrices import WholeMatrices
from foundry_ext.training.built_ins import build_optimizer
from tests.support.checkpoints import exit_codes
from tests.support.layouts import Case, SharedRanks, lay_out, one_step, whole
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config

pytestmark = pytest.mark.slow

OPTIMIZER = {"name": "muon", "lr": 0.02, "weight_decay": 0.1, "eps": 1e-4}
LORA = {"peft_config": {"r": 2, "target_modules": ["q_proj", "down_proj"]}}  # its shards can be empty
TWO_LAYERS = {"num_hidden_layers": 2}
CASES = [
    Case("llama", {"replicate": 4, "shard": 1}, sizes=TWO_LAYERS),
    Case("t5_v1_1", {"shard": 4}),
    Case("llama", {"shard": 4}, model=LORA, sizes=TWO_LAYERS),
    Case("gemma2", {"replicate": 2, "shard": 2, "cpu_offload": True}, sizes=TWO_LAYERS),
    Case("t5_v1_1", {"shard": 2, "tensor": 2}),
    Case("t5", {"pipeline": 2, "shard": 2}),
    Case("llama", {"context": 2, "shard": 2}, sizes=TWO_LAYERS),
    Case("llama", {"pipeline": 2, "tensor": 2}, model=LORA, sizes=TWO_LAYERS),
]
four_ranks = SharedRanks(4)


def take_steps(case):
    """The weights after two steps, and what the second step's update took."""
    wrapper, runtime = lay_out(case)
    optimizer = build_optimizer(wrapper, {**OPTIMIZER, "scale_parameter": case.family == "t5"})
    runtime.adopt_optimizer(optimizer)
    for step in range(2):
        one_step(wrapper, runtime, step)
        with (
            mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as batches,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        ):
            optimizer.step()
        runtime.end_step(optimizer)
    return {
        "weights": {name: whole(value) for name, value in wrapper.model.named_parameters()},
        "matrices": sum(len(call.args[0]) for call in batches.call_args_list),
        "exchanges": exchanges.call_count,
    }


@four_ranks
def every_case():
    return [take_steps(case) for case in CASES]


@four_ranks
def in_small_rounds():
    with mock.patch.object(WholeMatrices, "BATCH_ELEMENTS", 1):
        return take_steps(CASES[4])


@four_ranks
def in_bf16():
    return take_steps(Case("t5_v1_1", {"shard": 2, "tensor": 2}, run={"precision": "amp_bf16"}))


def step_of_a_plain_module(shard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ModuleList([nn.Linear(5, 7, bias=False), nn.Linear(7, 3, bias=False)]))
    shard(model)
    for parameter in model.parameters():
        gradient = torch.randn(parameter.shape)
        is_sharded = hasattr(parameter, "placements")
        parameter.grad = (
            distribute_tensor(gradient, parameter.device_mesh, parameter.placements)
            if is_sharded
            else gradient
        )
    build_optimizer(model, OPTIMIZER).step()
    return [whole(parameter) for parameter in model.parameters()]


@four_ranks
def sharded_by_hand():
    return step_of_a_plain_module(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (4,))))


def assert_same_as_one_process(ranks, case):
    alone = take_steps(Case(case.family, {}, case.model, case.sizes))
    assert {name for rank in ranks for name in rank["weights"]} == set(alone["weights"])
    for rank in ranks:
        expected = {name: alone["weights"][name] for name in rank["weights"]}
        torch.testing.assert_close(rank["weights"], expected, rtol=0, atol=1e-4)
    assert sum(rank["matrices"] for rank in ranks) == alone["matrices"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_layout_gives_one_processs_weights_and_shares_the_work(case):
    ranks = [results[CASES.index(case)] for results in four_ranks[every_case]]
    assert_same_as_one_process(ranks, case)
    assert min(rank["matrices"] for rank in ranks) > 0
    assert {rank["exchanges"] for rank in ranks} == {1 if case is CASES[0] else 2}


def test_large_matrices_take_several_rounds():
    assert_same_as_one_process(four_ranks[in_small_rounds], CASES[4])
    assert four_ranks[in_small_rounds][0]["exchanges"] == 2 * 9  # 36 matrices, four at a time


def test_bf16_stays_near_fp32():
    start = dict(lay_out(Case("t5_v1_1", {}))[0].model.named_parameters())
    exact, low = four_ranks[every_case][0][4]["weights"], four_ranks[in_bf16][0]["weights"]
    for name in (name for name in exact if "DenseReluDense" in name):
        assert 0 < (low[name] - exact[name]).norm() < 0.3 * (exact[name] - start[name]).norm()


def test_a_model_that_was_sharded_by_hand():
    for weights in four_ranks[sharded_by_hand]:
        torch.testing.assert_close(weights, step_of_a_plain_module(lambda model: None))


def run_config(folder, name, steps, **changes):
    settings = {"optimizer": OPTIMIZER, "scheduler": {"name": "wsd", "t_warmup": "0ba", "t_decay": "0ba"}}
    settings |= {"model__config_overrides": {"num_layers": 1}, "run_dir": str(folder / name)}
    return tiny_config("t5", folder, max_duration=f"{steps}ba", **settings, **changes)


def assert_same_run(run, plain):
    assert step_metrics(run, "loss") == pytest.approx(step_metrics(plain, "loss"), rel=0, abs=1e-4)
    weights, expected = (load_file(each / "hf/model.safetensors") for each in (run, plain))
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


def test_its_state_resumes_on_other_layouts(tmp_path):
    train(run_config(tmp_path, "plain", 5))
    train(run_config(tmp_path, "moved", 1))
    layouts = [{"shard": 2}, {"pipeline": 2}, {"tensor": 2}]
    hops = [run_config(tmp_path, "moved", 2 + hop, parallelism=each) for hop, each in enumerate(layouts)]
    run_ranks(exit_codes, 2, hops)
    train(run_config(tmp_path, "moved", 5))
    assert_same_run(tmp_path / "moved", tmp_path / "plain")


def train_on_xla(config, dumps):
    """Then some more updates by themselves: what they compile and read, and their program."""
    import torch_xla.core.xla_model as xm
    from torch_xla.debug import metrics

    optimizer = train(config).state.optimizers[0]
    for rate in (0.5, 0.25, 1.0):
        xm.wait_device_ops()
        metrics.clear_all()
        if rate == 0.5:
            shutil.rmtree(dumps)
        for group in optimizer.param_groups:
            group["lr"] = rate
            for parameter in group["params"]:
                parameter.grad = 2 * parameter.detach()
        optimizer.step()
        xm.mark_step()
    programs = [path.read_text() for path in dumps.glob("*after_optimizations.txt")]
    costs = [metrics.metric_data(name) for name in ("CompileTime", "TransferFromDeviceTime")]
    return costs, max(programs, key=len)


@pytest.mark.xla
def test_on_xla(tmp_path):
    train(run_config(tmp_path, "plain", 4))
    train(run_config(tmp_path, "moved", 1))
    config = run_config(tmp_path, "moved", 3, device="xla", parallelism={"shard": 2, "tensor": 2})
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path}/hlo --xla_dump_hlo_as_text"
    ((costs, program),) = run_ranks(train_on_xla, 1, config, tmp_path / "hlo", env={"XLA_FLAGS": flags})
    train(run_config(tmp_path, "moved", 4))
    assert_same_run(tmp_path / "moved", tmp_path / "plain")
    assert costs == [None, None]
    # T5's 18 matrices form four stacks, of 9, 3, 4 and 2. A device has a quarter of each, rounded up.
    products = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", program)
    assert (
        sorted(int(shape.split(",")[0]) if shape.count(",") == 2 else 1 for shape in products)
        == [1] * 45 + [3] * 15
    )
    collectives = re.findall(r" (all-to-all|all-gather|all-reduce)\(", program)
    assert collectives == ["all-to-all"] * (4 * 2 * 2)  # for each stack and mesh axis, there and back
