"""A stack of experts steps as its matrices would if each were a parameter of its own."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from foundry_ext.errors import ConfigError
from foundry_ext.training.built_ins import build_optimizer
from tests.support.layouts import whole
from tests.support.model_types import load, saved_tiny
from tests.support.processes import run_ranks

OPTIMIZERS = [
    {"name": "muon", "lr": 0.1, "weight_decay": 0.1},
    {"name": "muon", "lr": 0.1, "scale_parameter": True},
    {"name": "adamw_scaled", "lr": 0.1, "weight_decay": 0.1},
    {"name": "adafactor", "lr": 0.1, "weight_decay": 0.1, "beta1": 0.5},
]
# From one expert's fused weight or bias, its gate's and its up projection's, as the family's code reads them.
HALVES = {
    "mixtral": lambda fused: fused.chunk(2, 0),
    "llama4_text": lambda fused: fused.chunk(2, -1),
    "gpt_oss": lambda fused: (fused[..., ::2], fused[..., 1::2]),
}


def pieces(model_type, name, tensor):
    halves = HALVES[model_type] if "gate_up" in name else lambda alone: [alone]
    return [half for expert in tensor for half in halves(expert)]


def assert_steps_as_if_apart(model_type, folder, options, mesh=None):
    wrapper, generator = load(folder), torch.Generator().manual_seed(0)
    apart, by_name = nn.ModuleList(), {}
    for name, stack in wrapper.named_parameters():
        if ".experts." in name:
            stack.data *= torch.rand(stack.shape[0], *[1] * (stack.ndim - 1), generator=generator)
            for piece in pieces(model_type, name, stack.detach()):
                apart.append(nn.Linear(1, 1, bias=False) if piece.ndim == 2 else nn.LayerNorm(1, bias=False))
                apart[-1].weight = nn.Parameter(piece.clone())
                by_name.setdefault(name, []).append(apart[-1].weight)
    if mesh:
        fully_shard(wrapper.model.model.layers[0], mesh=mesh)
    optimizers = [build_optimizer(model, options) for model in (wrapper, apart)]
    for _ in range(3):
        for name, parameters in by_name.items():
            stack = wrapper.get_parameter(name)
            gradient = torch.randn(stack.shape, generator=generator)
            is_sharded = isinstance(stack, DTensor)
            stack.grad = distribute_tensor(gradient, mesh, stack.placements) if is_sharded else gradient
            for parameter, piece in zip(parameters, pieces(model_type, name, gradient), strict=True):
                parameter.grad = piece.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert by_name
    for name, parameters in by_name.items():
        actual = pieces(model_type, name, whole(wrapper.get_parameter(name)))
        torch.testing.assert_close(actual, parameters, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model_type", HALVES)
def test_each_experts_matrices_are_treated_apart(model_type, tmp_path):
    folder = saved_tiny(model_type, tmp_path)
    for options in OPTIMIZERS:
        assert_steps_as_if_apart(model_type, folder, options)


def steps_when_sharded(folder):
    mesh = init_device_mesh("cpu", (3,))
    for options in OPTIMIZERS:
        assert_steps_as_if_apart("gpt_oss", folder, options, mesh)


@pytest.mark.slow
def test_also_when_sharded_so_that_one_rank_has_no_expert(tmp_path):
    run_ranks(steps_when_sharded, 3, saved_tiny("gpt_oss", tmp_path))


def test_experts_in_an_unknown_layout_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="decoupled_adamw"):
        build_optimizer(load(saved_tiny("dbrx", tmp_path)), {"name": "muon"})
