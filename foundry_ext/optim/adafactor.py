"""Adafactor, T5's optimizer: a matrix keeps one second moment for each row and one for each column."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from foundry_ext.optim.base import HostCountedOptimizer, check_range, step_scalars
from foundry_ext.optim.shards import (
    PartialSum,
    local,
    local_gradient,
    sum_of_squares,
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
        # Sharded parameters go together, so that all their sums travel in two all-reduces.
        batches = [[parameter] for parameter in parameters if not isinstance(parameter, DTensor)]
        batches.append([parameter for parameter in parameters if isinstance(parameter, DTensor)])
        for batch in batches:
            self._update_together(batch, group, lr, newness)

    def _update_together(
        self, parameters: list[Tensor], group: dict[str, Any], lr: Any, newness: Any
    ) -> None:
        sums = {parameter: self._partial_sums(parameter, group) for parameter in parameters}
        sum_over_shards(partial for named in sums.values() for partial in named.values())
        factors, squares = {}, {}
        for parameter in parameters:
            factors[parameter] = self._update_moments(parameter, sums[parameter], newness, group["eps"][0])
            change = _normalised_gradient(parameter, factors[parameter])
            squares[parameter] = PartialSum(sum_of_squares(change), parameter)
        sum_over_shards(squares.values())

        for parameter in parameters:
            if len(parameters) > 1:  # Keeping them all would take as much memory as the gradients.
                change = _normalised_gradient(parameter, factors[parameter])
            weight, size = local(parameter), lr
            if group["scale_parameter"]:
                size = lr * _root_mean(sums[parameter]["weight"]).clamp(min=group["eps"][1])
            change.mul_(size / (_root_mean(squares[parameter]) / group["clip_threshold"]).clamp(min=1))
            if group["beta1"] is not None:
                momentum = local(self.state[parameter]["exp_avg"])
                change = momentum.mul_(group["beta1"]).add_(change, alpha=1 - group["beta1"])
            if group["weight_decay"]:
                change = change + weight * (size * group["weight_decay"])
            weight.sub_(change)

    def _partial_sums(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, PartialSum]:
        """Of the squares of the weight and the gradient, and of the rows' moments before this step."""
        sums = {}
        if group["scale_parameter"]:
            sums["weight"] = PartialSum(sum_of_squares(local(parameter)), parameter)
        if parameter.ndim >= 2:
            gradient = _exact_gradient(parameter)
            squares, old_rows = gradient * gradient, local(self.state[parameter]["exp_avg_sq_row"])
            sums["rows"] = PartialSum(squares.sum(-1), parameter, (-1,))
            sums["columns"] = PartialSum(squares.sum(-2), parameter, (-2,))
            sums["all"] = PartialSum(sums["rows"].value.sum(-1), parameter, (-2, -1))
            sums["old rows"] = PartialSum(old_rows.sum(-1), parameter, (-2,))
        return sums

    def _update_moments(
        self, parameter: Tensor, sums: dict[str, PartialSum], newness: Any, eps: float
    ) -> list[Tensor]:
        """Let the gradient join them with the weight `newness`, and return the factors that normalise it."""
        state = self.state[parameter]

        def running(old: Tensor, value: Tensor) -> Tensor:
            return local(old).mul_(1 - newness).add_((value + eps) * newness)

        if parameter.ndim < 2:
            gradient = _exact_gradient(parameter)
            return [running(state["exp_avg_sq"], gradient * gradient).rsqrt()]
        height, width = parameter.shape[-2:]
        rows = running(state["exp_avg_sq_row"], sums["rows"].value / width)
        columns = running(state["exp_avg_sq_col"], sums["columns"].value / height)
        mean_row = running(sums["old rows"].value / height, sums["all"].value / (height * width))
        # Roots first: an unused row's 1e-30 over a large mean would be flushed to zero.
        return [(rows.rsqrt() * mean_row.sqrt().unsqueeze(-1)).unsqueeze(-1), columns.rsqrt().unsqueeze(-2)]


def _normalised_gradient(parameter: Tensor, factors: list[Tensor]) -> Tensor:
    change = _exact_gradient(parameter) * factors[0]
    return change.mul_(factors[1]) if len(factors) > 1 else change


def _root_mean(squares: PartialSum) -> Tensor:
    return (squares.value / squares.parameter.numel()).sqrt()


def _exact_gradient(parameter: Tensor) -> Tensor:
    return local_gradient(parameter).to(_exact_dtype(parameter))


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
