"""Each optimizer takes the same steps, and keeps the same state, on shards and on XLA as on one CPU."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_optimizer
from tests.support.processes import run_ranks

CONFIGS = [
    {"name": "decoupled_adamw", "weight_decay": 1e-4},
    {"name": "decoupled_adamw", "amsgrad": True, "weight_decay": 0},
    {"name": "decoupled_lionw", "weight_decay": 1e-4},
    {"name": "adamw_scaled", "weight_decay": 0.1},
    {"name": "adafactor"},
    {"name": "adafactor", "beta1": 0.9, "weight_decay": 0.1, "scale_parameter": False},
]
# 0 and 1 are the values that XLA would compile in.
RATES = [0.1, 0.05, 0.02, 0.0, 1.0, 0.03]
SHAPES = [(7, 5), (8, 6), (5, 6), (8,), (1, 3), (7,), (5, 3)]


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def train(config, parameters, place_gradient, after_step=lambda: None):
    optimizer = build_optimizer(nn.ParameterList(parameters), {"lr": RATES[0], **config})
    for step, rate in enumerate(RATES, 1):
        for parameter, gradient in zip(parameters, values(step), strict=True):
            parameter.grad = place_gradient(gradient, parameter)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        after_step()
    return [{"weight": parameter.detach(), **optimizer.state[parameter]} for parameter in parameters]


def assert_same_as_one_cpu(results):
    for config, result in zip(CONFIGS, results, strict=True):
        expected = train(config, [nn.Parameter(value) for value in values(0)], lambda gradient, _: gradient)
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)


def train_on_a_mesh():
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))

    def sharded_parameters():
        """As FSDP2 leaves them after tensor parallelism, beside others on a smaller mesh and on none."""
        start = values(0)
        splits = [None, Shard(0), Shard(1), Shard(0), None]
        module = nn.ParameterList(
            value if split is None else distribute_tensor(value, mesh["tensor"], [split])
            for value, split in zip(start, splits, strict=False)
        )
        holder = nn.Module()
        holder.held = module
        fully_shard(holder, mesh=mesh["shard"])
        return [*module, nn.Parameter(distribute_tensor(start[5], mesh["tensor"])), nn.Parameter(start[6])]

    def place_gradient(gradient, parameter):
        if not isinstance(parameter, DTensor):
            return gradient
        if parameter.placements == (Replicate(),):
            share = 0.25 + 0.5 * mesh["tensor"].get_local_rank()
            return DTensor.from_local(gradient * share, parameter.device_mesh, [Partial()])
        return distribute_tensor(gradient, parameter.device_mesh, parameter.placements)

    with pytest.raises(ConfigError, match=r"on a sharded model. Use one of adafactor"):
        build_optimizer(nn.ParameterList(sharded_parameters()), {"name": "clip_lion"})
    return [
        [
            {
                key: value.full_tensor() if isinstance(value, DTensor) else value
                for key, value in state.items()
            }
            for state in train(config, sharded_parameters(), place_gradient)
        ]
        for config in CONFIGS
    ]


@pytest.mark.slow
def test_on_uneven_shards_of_mixed_meshes():
    for results in run_ranks(train_on_a_mesh, 4, timeout=300):
        assert_same_as_one_cpu(results)


def train_on_xla():
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics

    device, results, counts = xm.xla_device(), [], []

    def after_step():
        xm.mark_step()
        xm.wait_device_ops()
        counts.append(
            [(metrics.metric_data(name) or [0])[0] for name in ("CompileTime", "TransferFromDeviceTime")]
        )

    for config in CONFIGS:
        parameters = [nn.Parameter(value.to(device)) for value in values(0)]
        metrics.clear_all()
        states = train(config, parameters, lambda gradient, _: gradient.to(device), after_step)
        results.append([{key: value.cpu() for key, value in state.items()} for state in states])
    with pytest.raises(ConfigError, match=r"on XLA. Use one of adafactor"):
        build_optimizer(nn.ParameterList(parameters), {"name": "adalr_lion"})
    return results, torch.tensor(counts).view(len(CONFIGS), len(RATES), 2)


@pytest.mark.slow
@pytest.mark.xla
def test_on_xla_without_reading_or_recompiling():
    environment = {"PJRT_DEVICE": "CPU", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    ((results, counts),) = run_ranks(train_on_xla, 1, env=environment, timeout=300)
    assert_same_as_one_cpu(results)
    compilations, reads = counts.unbind(-1)
    assert (compilations[:, 0] > 0).all()
    assert compilations[:, -1].tolist() == compilations[:, 1].tolist()
    assert not reads.any()


def test_with_a_gpus_foreach_kernels(monkeypatch):
    with monkeypatch.context() as patch:
        for module in ("adafactor", "adamw", "shards"):
            patch.setattr(f"foundry_ext.optim.{module}.has_foreach_kernels", lambda _: True)
        patch.setattr("foundry_ext.optim.adamw._WEIGHTS_AT_ONCE", 3)
        results = [
            train(config, [nn.Parameter(value) for value in values(0)], lambda gradient, _: gradient)
            for config in CONFIGS
        ]
    assert_same_as_one_cpu(results)


@pytest.mark.parametrize("config", CONFIGS[-2:])
def test_adafactor_steps_a_gpus_stacks_as_it_does_each_parameter(config, monkeypatch):
    monkeypatch.setitem(globals(), "SHAPES", [(7, 5), (8,), (), (2, 3, 4)] * 3)
    monkeypatch.setattr("foundry_ext.optim.adafactor._VALUES_AT_ONCE", 70)
    results = []
    for stacks in (True, False):
        monkeypatch.setattr("foundry_ext.optim.adafactor.has_foreach_kernels", lambda _, on=stacks: on)
        results.append(train(config, [nn.Parameter(value) for value in values(0)], lambda grad, _: grad))
    torch.testing.assert_close(*results)
