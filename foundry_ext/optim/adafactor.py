"""Adafactor, T5's optimizer: a matrix keeps one second moment for each row and one for each column."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from foundry_ext.optim.base import HostCountedOptimizer, check_range, step_scalars
from foundry_ext.optim.shards import (
    local,
    local_gradient,
    root_mean_square,
    sum_over_shards,
    zeros_without_dim,
)


class Adafactor(HostCountedOptimizer):
    """The rule and options of `transformers.Adafactor`, with the learning rate taken from the scheduler.

    That class can't be used: it calls Composer's closure with gradients off, and reads from the device
    once for each parameter.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        eps: Sequence[float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = False,
        warmup_init: bool = False,
    ) -> None:
        if relative_step or warmup_init:
            raise ValueError(
                "relative_step and warmup_init must be false, since the scheduler sets the learning rate. "
                "For the same steps, use lr: 0.01 with scheduler: {name: inv_sqrt, t_warmup: 10000ba} "
                "(inv_sqrt_with_warmup in place of warmup_init)."
            )
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
        }
        super().__init__(params, defaults)
        for group in self.param_groups:
            _check_options(group)

    def initial_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        dtype = _exact_dtype(parameter)
        if parameter.ndim < 2:
            state = {"exp_avg_sq": torch.zeros_like(parameter, dtype=dtype)}
        else:
            state = {
                "exp_avg_sq_row": zeros_without_dim(parameter, -1, dtype),
                "exp_avg_sq_col": zeros_without_dim(parameter, -2, dtype),
            }
        if group["beta1"] is not None:
            state["exp_avg"] = torch.zeros_like(parameter, dtype=dtype)
        return state

    def update(self, parameters: list[Tensor], group: dict[str, Any], step: int) -> None:
        lr, newness = step_scalars(parameters[0], group["lr"], step ** group["decay_rate"])
        for parameter in parameters:
            weight = local(parameter)
            size = lr
            if group["scale_parameter"]:
                size = lr * root_mean_square(weight, parameter).clamp(min=group["eps"][1])
            change = self._normalised_gradient(parameter, newness, group["eps"][0])
            change.mul_(size / (root_mean_square(change, parameter) / group["clip_threshold"]).clamp(min=1))
            if group["beta1"] is not None:
                momentum = local(self.state[parameter]["exp_avg"])
                change = momentum.mul_(group["beta1"]).add_(change, alpha=1 - group["beta1"])
            if group["weight_decay"]:
                change = change + weight * (size * group["weight_decay"])
            weight.sub_(change)

    def _normalised_gradient(self, parameter: Tensor, newness: Any, eps: float) -> Tensor:
        """The gradient over its running root mean square, which it joins with the weight `newness`."""
        state = self.state[parameter]
        gradient = local_gradient(parameter).to(_exact_dtype(parameter))
        squares = gradient * gradient

        def running(name: str, value: Tensor) -> Tensor:
            return local(state[name]).mul_(1 - newness).add_((value + eps) * newness)

        def mean(part: Tensor, dim: int, parameter_dim: int) -> Tensor:
            return sum_over_shards(part.sum(dim), parameter, parameter_dim) / parameter.shape[parameter_dim]

        if parameter.ndim < 2:
            return gradient * running("exp_avg_sq", squares).rsqrt()
        rows = running("exp_avg_sq_row", mean(squares, -1, -1))
        columns = running("exp_avg_sq_col", mean(squares, -2, -2))
        del squares
        # Roots first: an unused row's 1e-30 over a large mean would be flushed to zero.
        row_factors = rows.rsqrt() * mean(rows, -1, -2).sqrt().unsqueeze(-1)
        return (gradient * row_factors.unsqueeze(-1)).mul_(columns.rsqrt().unsqueeze(-2))


def _exact_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _check_options(group: dict[str, Any]) -> None:
    check_range("lr", group["lr"], 0)
    check_range("weight_decay", group["weight_decay"], 0)
    check_range("decay_rate", group["decay_rate"], -math.inf, below=0)
    check_range("clip_threshold", group["clip_threshold"], 1e-30)
    if group["beta1"] is not None:
        check_range("beta1", group["beta1"], 0, below=1)
    if not isinstance(group["eps"], Sequence) or len(group["eps"]) != 2:
        raise ValueError(f"eps must be two numbers, such as [1.0e-30, 1.0e-3], not {group['eps']!r}.")
    for eps in group["eps"]:
        check_range("Each of eps", eps, 0)
