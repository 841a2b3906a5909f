"""Adafactor, T5's optimizer: a matrix keeps one second moment for each row and one for each column."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from foundry_ext.optim.base import Factors, Group, HostCountedOptimizer, Scalar, check_range
from foundry_ext.optim.shards import (
    PartialSum,
    local,
    local_gradient,
    root_mean_square_of_each,
    sum_of_squares,
    sum_over_shards,
    zeros_for_each_expert,
    zeros_without_dim,
)


class Adafactor(HostCountedOptimizer):
    """The rule and options of `transformers.Adafactor`, with the learning rate taken from the scheduler.

    That class can't be used: it calls Composer's closure with gradients off, and reads from the device
    once for each parameter.
    """

    def __init__(
        self,
        params: ParamsT,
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

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        dtype = _exact_dtype(parameter)
        stack = self.stacks.get(parameter)
        if parameter.ndim < (3 if stack else 2):
            state = {"exp_avg_sq": torch.zeros_like(parameter, dtype=dtype)}
        elif stack:
            _, projections, rows, columns = stack.split(torch.empty(parameter.shape, device="meta")).shape
            state = {
                "exp_avg_sq_row": zeros_for_each_expert(parameter, (projections, rows), dtype),
                "exp_avg_sq_col": zeros_for_each_expert(parameter, (projections, columns), dtype),
            }
        else:
            state = {
                "exp_avg_sq_row": zeros_without_dim(parameter, -1, dtype),
                "exp_avg_sq_col": zeros_without_dim(parameter, -2, dtype),
            }
        if group["beta1"] is not None:
            state["exp_avg"] = torch.zeros_like(parameter, dtype=dtype)
        return state

    def factors(self, group: Group, step: int) -> Sequence[float]:
        return group["lr"], step ** group["decay_rate"]

    def update(self, parameters: list[Tensor], group: Group, step: int, factors: Factors) -> None:
        lr, share_of_new = factors
        for parameter in (each for each in parameters if each in self.stacks):
            self._update_experts(parameter, group, lr, share_of_new)
        parameters = [each for each in parameters if each not in self.stacks]
        # Sharded parameters go together, so that all their sums travel in two all-reduces.
        batches = [[parameter] for parameter in parameters if not isinstance(parameter, DTensor)]
        batches.append([parameter for parameter in parameters if isinstance(parameter, DTensor)])
        for batch in batches:
            self._update_together(batch, group, lr, share_of_new)

    def _update_experts(self, parameter: Tensor, group: Group, lr: Scalar, share_of_new: Scalar) -> None:
        """Sharding leaves each expert whole on some rank, so no sum needs another rank's part."""
        stack, state, eps = self.stacks[parameter], self.state[parameter], group["eps"][0]
        weights, gradients = stack.split(local(parameter)), stack.split(_exact_gradient(parameter))
        if parameter.ndim == 2:  # a bias for each expert
            squares = _running(state["exp_avg_sq"], _exact_gradient(parameter).square() + eps, share_of_new)
            change = gradients * stack.split(squares).rsqrt()
        else:
            squares = gradients.square()
            rows = _running(state["exp_avg_sq_row"], squares.mean(-1) + eps, share_of_new)
            columns = _running(state["exp_avg_sq_col"], squares.mean(-2) + eps, share_of_new)
            row_factors = rows.rsqrt() * rows.mean(-1, keepdim=True).sqrt()
            change = gradients * row_factors.unsqueeze(-1) * columns.rsqrt().unsqueeze(-2)
        size = lr
        if group["scale_parameter"]:
            size = lr * root_mean_square_of_each(weights).clamp(min=group["eps"][1])
        change = change * size / (root_mean_square_of_each(change) / group["clip_threshold"]).clamp(min=1)
        decay = stack.join(weights * (size * group["weight_decay"])) if group["weight_decay"] else None
        self._take_step(parameter, stack.join(change), decay, group)

    def _take_step(self, parameter: Tensor, change: Tensor, decay: Tensor | None, group: Group) -> None:
        if group["beta1"] is not None:
            momentum = local(self.state[parameter]["exp_avg"])
            change = momentum.mul_(group["beta1"]).add_(change, alpha=1 - group["beta1"])
        local(parameter).sub_(change if decay is None else change + decay)

    def _update_together(
        self, parameters: list[Tensor], group: Group, lr: Scalar, share_of_new: Scalar
    ) -> None:
        sums = {parameter: self._partial_sums(parameter, group) for parameter in parameters}
        sum_over_shards(partial for named in sums.values() for partial in named.values())
        factors, squares = {}, {}
        for parameter in parameters:
            factors[parameter] = self._update_moments(
                parameter, sums[parameter], share_of_new, group["eps"][0]
            )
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
            decay = weight * (size * group["weight_decay"]) if group["weight_decay"] else None
            self._take_step(parameter, change, decay, group)

    def _partial_sums(self, parameter: Tensor, group: Group) -> dict[str, PartialSum]:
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
        self, parameter: Tensor, sums: dict[str, PartialSum], share_of_new: Scalar, eps: float
    ) -> list[Tensor]:
        """Add the gradient to the running moments, and return the factors that normalise it."""
        state = self.state[parameter]

        def running(old: Tensor, value: Tensor) -> Tensor:
            return _running(old, value + eps, share_of_new)

        if parameter.ndim < 2:
            gradient = _exact_gradient(parameter)
            return [running(state["exp_avg_sq"], gradient * gradient).rsqrt()]
        height, width = parameter.shape[-2:]
        rows = running(state["exp_avg_sq_row"], sums["rows"].value / width)
        columns = running(state["exp_avg_sq_col"], sums["columns"].value / height)
        mean_row = running(sums["old rows"].value / height, sums["all"].value / (height * width))
        # Roots first: an unused row's 1e-30 over a large mean would be flushed to zero.
        return [(rows.rsqrt() * mean_row.sqrt().unsqueeze(-1)).unsqueeze(-1), columns.rsqrt().unsqueeze(-2)]


def _running(average: Tensor, value: Tensor, share_of_new: Scalar) -> Tensor:
    """Move this rank's part of `average` towards `value`, in place, and return it."""
    return local(average).mul_(1 - share_of_new).add_(value * share_of_new)


def _normalised_gradient(parameter: Tensor, factors: list[Tensor]) -> Tensor:
    change = _exact_gradient(parameter) * factors[0]
    return change.mul_(factors[1]) if len(factors) > 1 else change


def _root_mean(squares: PartialSum) -> Tensor:
    return (squares.value / squares.parameter.numel()).sqrt()


def _exact_gradient(parameter: Tensor) -> Tensor:
    return local_gradient(parameter).to(_exact_dtype(parameter))


def _exact_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _check_options(group: Group) -> None:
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
