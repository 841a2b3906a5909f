import copy
import math

import composer.optim
import llmfoundry.optim
import pytest
import torch
import transformers

from foundry_ext.foundry.optim import DecoupledLionW
from foundry_ext.optim import build
from foundry_ext.optim.shards import root_mean_squares

OPTIMIZERS = {**build.OPTIMIZERS, "decoupled_lionw": DecoupledLionW}
SCHEDULE = [0.0, 0.5, 1.0, 1.0, 0.7, 0.2]


class PlainScaledAdamW(torch.optim.Optimizer):
    """The documented rule, one line at a time."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        beta1, beta2 = group["betas"]
        for w in (w for w in group["params"] if w.grad is not None):
            t, m, v = self.state.get(w, (0, 0, 0))
            t, m, v = t + 1, beta1 * m + (1 - beta1) * w.grad, beta2 * v + (1 - beta2) * w.grad**2
            self.state[w] = t, m, v
            size = (
                group["lr"] * max(1e-3, w.square().mean().sqrt()) * math.sqrt(1 - beta2**t) / (1 - beta1**t)
            )
            w -= size * m / (v.sqrt() + group["eps"])
            w *= 1 - group["lr"] * group["weight_decay"]


def hf_adafactor(params, **options):
    return transformers.Adafactor(params, relative_step=False, **options)


CASES = [
    ("decoupled_adamw", composer.optim.DecoupledAdamW, {}),
    ("decoupled_adamw", composer.optim.DecoupledAdamW, {"weight_decay": 0.05, "amsgrad": True, "eps": 0.1}),
    ("decoupled_adamw", composer.optim.DecoupledAdamW, {"weight_decay": 0.05, "lr": 0.0}),
    ("decoupled_lionw", llmfoundry.optim.DecoupledLionW, {"weight_decay": 0.05}),
    ("adamw_scaled", PlainScaledAdamW, {}),
    ("adamw_scaled", PlainScaledAdamW, {"weight_decay": 0.5, "eps": 0.1, "betas": [0.8, 0.9]}),
    ("adafactor", hf_adafactor, {}),
    ("adafactor", hf_adafactor, {"beta1": 0.9, "weight_decay": 0.1, "clip_threshold": 0.5}),
    ("adafactor", hf_adafactor, {"scale_parameter": False, "decay_rate": -0.5, "eps": [0.01, 0.1]}),
]


def make_parameters(dtype):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in [(9, 37), (37,), (2, 3, 5), (4, 4)]]
    return [torch.nn.Parameter(value.to(dtype)) for value in [*values, torch.zeros(6)]]


def take_steps(optimizer, parameters, lr, steps, transposed=False):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in parameters:
            parameter.grad = (torch.randn(parameter.shape, generator=generator) / (1 + step)).to(parameter)
        parameters[0].grad[3] = 0  # like a token that never occurs
        if transposed:
            parameters[0].grad = parameters[0].grad.T.contiguous().T
        if step % 2:
            parameters[3].grad = None  # falls behind the others' step count
        optimizer.param_groups[0]["lr"] = lr * SCHEDULE[step]
        optimizer.step()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-6)])
@pytest.mark.parametrize(("name", "reference", "options"), CASES)
def test_steps_match_the_reference(name, reference, options, dtype, tolerance, transposed):
    options = {"lr": 0.03, **options}
    ours, theirs = make_parameters(dtype), make_parameters(torch.float64)
    take_steps(OPTIMIZERS[name](ours, **options), ours, options["lr"], range(6), transposed)
    take_steps(reference(theirs, **options), theirs, options["lr"], range(6))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "first_class"),
    [
        *OPTIMIZERS.items(),
        ("decoupled_adamw", composer.optim.DecoupledAdamW),
        ("decoupled_lionw", llmfoundry.optim.DecoupledLionW),
    ],
)
def test_a_saved_state_carries_on_even_from_the_stock_class(name, first_class):
    straight, resumed = make_parameters(torch.float64), make_parameters(torch.float64)
    take_steps(OPTIMIZERS[name](straight, lr=0.03), straight, 0.03, range(6))
    first, second = first_class(resumed, lr=0.03), OPTIMIZERS[name](resumed, lr=0.03)
    take_steps(first, resumed, 0.03, range(3))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    take_steps(second, resumed, 0.03, range(3, 6))
    torch.testing.assert_close(resumed, straight, rtol=1e-12, atol=1e-12)
    assert type(second).__qualname__ == first_class.__qualname__


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_closure_runs_with_gradients_on(name):
    weight = torch.nn.Parameter(torch.ones(2, 2))

    def closure():
        weight.sum().backward()
        return 7

    assert OPTIMIZERS[name]([weight], lr=0.1).step(closure) == 7
    assert (weight < 0.95).all()


def test_the_size_of_a_large_matrix_is_accurate():
    matrix = torch.full((4096, 2048), 0.1)
    assert root_mean_squares([matrix], [matrix])[0].item() == pytest.approx(0.1, rel=1e-5)
