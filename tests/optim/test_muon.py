"""Muon's rule on one CPU, and which parameters take it."""

import re

import pytest
import torch
from torch import nn

from foundry_ext.config import parse_config
from foundry_ext.errors import ConfigError
from foundry_ext.optim.muon import orthogonalise
from foundry_ext.optim.whole_matrices import WholeMatrices
from foundry_ext.parallel.start import find_devices
from foundry_ext.training.built_ins import build_optimizer
from foundry_ext.training.planner.model_summary import summarize_model
from foundry_ext.training.resolve import resolve_run
from tests.support.layouts import Case, build_wrapper, lay_out
from tests.support.runs import tiny_config

RATES = [0.02, 0.0, 0.03, 0.01]


def small_model(dtype=torch.float64):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8), nn.Embedding(8, 8)) for _ in range(3)]
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks), "head": nn.Linear(8, 5)}).to(dtype)


def split(model):
    """The hidden matrices, and the rest."""
    named = dict(model.named_parameters())
    matrices = [named.pop(f"blocks.{block}.{layer}.weight") for block in range(3) for layer in range(2)]
    return matrices, list(named.values())


def take_steps(model, *optimizers):
    for step, rate in enumerate(RATES):
        torch.manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape).to(parameter)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
    return model.state_dict()


class MuonBySVD(torch.optim.Optimizer):
    """The documented rule, with the polynomial applied to the singular values themselves."""

    def __init__(self, params, momentum=0.95, weight_decay=0.0, scale_parameter=False):
        super().__init__(params, {})
        self.settings = momentum, weight_decay, scale_parameter

    @torch.no_grad()
    def step(self):
        (group,), (momentum, weight_decay, scale_parameter) = self.param_groups, self.settings
        for w in group["params"]:
            self.state[w] = buffer = momentum * self.state.get(w, 0) + w.grad
            u, s, vt = torch.linalg.svd(w.grad + momentum * buffer, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            size = 0.2 * max(w.shape) ** 0.5 * (w.square().mean().sqrt() if scale_parameter else 1)
            w.copy_(w * (1 - group["lr"] * weight_decay) - group["lr"] * size * (u * s) @ vt)


@pytest.mark.parametrize("batch_elements", [1, 400, 2**25])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-6)])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.8, "weight_decay": 0.5}, {"scale_parameter": True, "weight_decay": 0.5}]
)
def test_matrices_follow_the_rule_and_the_rest_adamw(options, dtype, tolerance, batch_elements, monkeypatch):
    monkeypatch.setattr(WholeMatrices, "BATCH_ELEMENTS", batch_elements)
    ours, plain = small_model(dtype), small_model()
    matrices, rest = split(plain)
    adam = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": options.get("weight_decay", 0)}
    if options.get("scale_parameter"):
        adamw = build_optimizer(nn.ParameterList(rest), {"name": "adamw_scaled", **adam})
    else:
        adamw = torch.optim.AdamW(rest, **adam)
    torch.testing.assert_close(
        take_steps(ours, build_optimizer(ours, {"name": "muon", **options})),
        take_steps(plain, MuonBySVD(matrices, **options), adamw),
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
    )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_steps_are_those_of_torchs_muon(dtype):
    start, ours, theirs = (small_model(torch.float32) for _ in range(3))
    optimizer = build_optimizer(ours, {"name": "muon", "weight_decay": 0.1})
    optimizer.whole_matrices = WholeMatrices(dtype)
    take_steps(ours, optimizer)
    take_steps(theirs, torch.optim.Muon(split(theirs)[0], adjust_lr_fn="match_rms_adamw"))
    for first, own, other in zip(*(split(model)[0] for model in (start, ours, theirs)), strict=True):
        assert (own - other).norm() < 0.03 * (other - first).norm()  # torch's always rounds to bf16


def test_each_matrix_of_a_batch_has_its_own_scale_and_zeros_stay_zeros():
    matrix = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    small, large, zero = orthogonalise(torch.stack([1e-5 * matrix, 1e5 * matrix, 0 * matrix]))
    torch.testing.assert_close(small, large)
    assert (torch.linalg.svdvals(small) - 1).abs().max() < 0.35 and not zero.any()


def muon_names(wrapper, **options):
    optimizer = build_optimizer(wrapper, {"name": "muon", **options})
    names = {parameter: name for name, parameter in wrapper.named_parameters()}
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(names)
    return {names[p]: g["lr"] for g in optimizer.param_groups for p in g["params"] if g["use_muon"]}


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("t5_v1_1", r"\.([qkvo]|wi_.|wo)\.weight"),
        ("llama_biased", r"_proj\.weight"),
        ("gemma3", r"_proj\.weight"),
    ],
)
def test_only_the_blocks_projections_are_orthogonalised(family, pattern):
    wrapper = build_wrapper(Case(family, {}), "meta")
    assert set(muon_names(wrapper)) == {
        name for name, _ in wrapper.named_parameters() if re.search(pattern, name)
    }


def test_a_family_can_choose_and_groups_keep_their_settings():
    wrapper = build_wrapper(Case("llama", {}), "meta")
    mlp = wrapper.hf_model.model.layers[0].mlp
    wrapper.hidden_matrices = lambda: [mlp.up_proj.weight, mlp.down_proj.weight]
    rates = muon_names(wrapper, lr=0.1, param_groups=[{"param_str_match": "down_proj|norm", "lr": 0.5}])
    assert {name.split(".")[-2]: lr for name, lr in rates.items()} == {"up_proj": 0.1, "down_proj": 0.5}
    wrapper.hidden_matrices = lambda: [wrapper.hf_model.model.norm.weight]
    with pytest.raises(ConfigError, match="two-dimensional"):
        muon_names(wrapper)


def test_a_model_without_hidden_matrices_is_reported():
    with pytest.warns(UserWarning, match="every parameter takes AdamW"):
        build_optimizer(nn.Linear(2, 2), {"name": "muon"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1}, "momentum must be"),
        ({"param_groups": [{"param_str_match": "head", "momentum": -1}]}, "momentum must be"),
        ({"param_groups": [{"param_str_match": "head", "use_muon": True}]}, "use_muon isn't an option"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(small_model(), {"name": "muon", **options})


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("amp_bf16", torch.bfloat16)])
def test_the_products_are_in_the_runs_precision(precision, dtype):
    wrapper, runtime = lay_out(Case("llama", {}, run={"precision": precision}))
    optimizer = build_optimizer(wrapper, {"name": "muon"})
    runtime.adopt_optimizer(optimizer)
    results = optimizer.whole_matrices.apply(orthogonalise, wrapper.hidden_matrices(), torch.ones_like)
    assert {result.dtype for _, result in results} == {dtype}


def test_check_counts_one_moment_for_a_matrix_and_two_for_the_rest(tmp_path):
    config = parse_config(tiny_config("llama", tmp_path, optimizer={"name": "muon"}))
    footprint = summarize_model(resolve_run(config, find_devices)).footprint
    norms = 2 * 2 * 64 * 4
    assert footprint.blocks.optimizer == footprint.blocks.weights + norms
    assert footprint.rest.optimizer == 2 * footprint.rest.weights
