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
    has_foreach_kernels,
    local,
    local_gradient,
    root_mean_square_of_each,
    sum_over_shards,
    zeros_for_each_expert,
    zeros_without_dim,
)

Bundle = list[Tensor]  # parameters of one shape and layout

_VALUES_AT_ONCE = 2**24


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
        bundles = _bundles([each for each in parameters if each not in self.stacks])
        # Sharded parameters go together, so that all their sums travel in two all-reduces.
        batches = [[bundle] for bundle in bundles if not isinstance(bundle[0], DTensor)]
        batches.append([bundle for bundle in bundles if isinstance(bundle[0], DTensor)])
        for batch in batches:
            self._update_together(batch, group, lr, share_of_new)

    def _update_experts(self, parameter: Tensor, group: Group, lr: Scalar, share_of_new: Scalar) -> None:
        """Sharding leaves each expert whole on some rank, so no sum needs another rank's part."""
        stack, state, eps = self.stacks[parameter], self.state[parameter], group["eps"][0]
        gradient = local_gradient(parameter).to(_exact_dtype(parameter))
        weights, gradients = stack.split(local(parameter)), stack.split(gradient)
        if parameter.ndim == 2:  # a bias for each expert
            squares = _running(state["exp_avg_sq"], gradient.square() + eps, share_of_new)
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
        decay = stack.join(weights * (size * group["weight_decay"]))[None] if group["weight_decay"] else None
        self._take_step([parameter], stack.join(change)[None], decay, group)

    def _take_step(self, bundle: Bundle, change: Tensor, decay: Tensor | None, group: Group) -> None:
        if group["beta1"] is not None:
            change = (self._state_of(bundle, "exp_avg") * group["beta1"]).add_(
                change, alpha=1 - group["beta1"]
            )
            self._store(bundle, "exp_avg", change)
        changes = (change if decay is None else change + decay).unbind()
        torch._foreach_sub_([local(parameter) for parameter in bundle], changes)

    def _update_together(self, bundles: list[Bundle], group: Group, lr: Scalar, share_of_new: Scalar) -> None:
        all_sums = [self._partial_sums(bundle, group) for bundle in bundles]
        sum_over_shards(partial for sums in all_sums for partial in sums.values())
        all_factors = []
        for bundle, sums in zip(bundles, all_sums, strict=True):
            all_factors.append(self._update_moments(bundle, sums, share_of_new, group["eps"][0]))
            change = _normalised_gradients(bundle, all_factors[-1])
            sums["change"] = PartialSum(_sum_of_squares_of_each(change), bundle[0])
        sum_over_shards(sums["change"] for sums in all_sums)

        for bundle, sums, factors in zip(bundles, all_sums, all_factors, strict=True):
            if len(bundles) > 1:  # Keeping them all would take as much memory as the gradients.
                change = _normalised_gradients(bundle, factors)
            size = lr
            if group["scale_parameter"]:
                size = lr * _root_mean(sums["weight"]).clamp(min=group["eps"][1])
            change.mul_(size / (_root_mean(sums["change"]) / group["clip_threshold"]).clamp(min=1))
            decay = _stacked(bundle) * (size * group["weight_decay"]) if group["weight_decay"] else None
            self._take_step(bundle, change, decay, group)

    def _partial_sums(self, bundle: Bundle, group: Group) -> dict[str, PartialSum]:
        """Of the squares of the weights and the gradients, and of the rows' moments before this step."""
        sums, like = {}, bundle[0]
        if group["scale_parameter"]:
            sums["weight"] = PartialSum(_sum_of_squares_of_each(_stacked(bundle)), like)
        if like.ndim >= 2:
            gradients = _exact_gradients(bundle)
            squares = gradients * gradients
            sums["rows"] = PartialSum(squares.sum(-1), like, (-1,))
            sums["columns"] = PartialSum(squares.sum(-2), like, (-2,))
            sums["all"] = PartialSum(sums["rows"].value.sum(-1), like, (-2, -1))
            sums["old rows"] = PartialSum(self._state_of(bundle, "exp_avg_sq_row").sum(-1), like, (-2,))
        return sums

    def _update_moments(
        self, bundle: Bundle, sums: dict[str, PartialSum], share_of_new: Scalar, eps: float
    ) -> list[Tensor]:
        """Add the gradients to the running moments, and return the factors that normalise them."""

        def running(old: Tensor, value: Tensor) -> Tensor:
            return old * (1 - share_of_new) + (value + eps) * share_of_new

        def moment(name: str, value: Tensor) -> Tensor:
            new = running(self._state_of(bundle, name), value)
            self._store(bundle, name, new)
            return new

        if bundle[0].ndim < 2:
            gradients = _exact_gradients(bundle)
            return [moment("exp_avg_sq", gradients * gradients).rsqrt()]
        height, width = bundle[0].shape[-2:]
        rows = moment("exp_avg_sq_row", sums["rows"].value / width)
        columns = moment("exp_avg_sq_col", sums["columns"].value / height)
        mean_row = running(sums["old rows"].value / height, sums["all"].value / (height * width))
        # Roots first: an unused row's 1e-30 over a large mean would be flushed to zero.
        return [(rows.rsqrt() * mean_row.sqrt().unsqueeze(-1)).unsqueeze(-1), columns.rsqrt().unsqueeze(-2)]

    def _state_of(self, bundle: Bundle, name: str) -> Tensor:
        return _stacked([self.state[parameter][name] for parameter in bundle])

    def _store(self, bundle: Bundle, name: str, values: Tensor) -> None:
        torch._foreach_copy_([local(self.state[parameter][name]) for parameter in bundle], values.unbind())


def _bundles(parameters: list[Tensor]) -> list[Bundle]:
    """A GPU steps parameters that lie alike as one stack, or it would wait for 40 launches for each."""
    if not parameters or not has_foreach_kernels(local(parameters[0])):
        return [[parameter] for parameter in parameters]
    alike: dict[object, Bundle] = {}
    for parameter in parameters:
        layout = (parameter.device_mesh, parameter.placements) if isinstance(parameter, DTensor) else None
        alike.setdefault((parameter.shape, layout), []).append(parameter)
    bundles = []
    for members in alike.values():
        # Not by this rank's part, since all ranks must make the same bundles.
        ranks = members[0].device_mesh.size() if isinstance(members[0], DTensor) else 1
        count = max(_VALUES_AT_ONCE * ranks // max(members[0].numel(), 1), 1)
        bundles += [members[first : first + count] for first in range(0, len(members), count)]
    return bundles


def _stacked(tensors: list[Tensor]) -> Tensor:
    """This rank's parts, along a new first dimension. One alone is not copied."""
    parts = [local(tensor) for tensor in tensors]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


def _sum_of_squares_of_each(stack: Tensor) -> Tensor:
    """In a shape that broadcasts against the stack."""
    stack = stack.to(_exact_dtype(stack))
    if stack.ndim == 1:
        return stack.square()
    # By rows, since a CPU's norm of millions of numbers adds them in order and loses three digits.
    rows = torch.linalg.vector_norm(stack, dim=-1, keepdim=True)
    return rows.square().sum(tuple(range(1, stack.ndim)), keepdim=True)


def _running(average: Tensor, value: Tensor, share_of_new: Scalar) -> Tensor:
    """Move this rank's part of `average` towards `value`, in place, and return it."""
    return local(average).mul_(1 - share_of_new).add_(value * share_of_new)


def _normalised_gradients(bundle: Bundle, factors: list[Tensor]) -> Tensor:
    change = _exact_gradients(bundle) * factors[0]
    return change.mul_(factors[1]) if len(factors) > 1 else change


def _root_mean(squares: PartialSum) -> Tensor:
    return (squares.value / squares.parameter.numel()).sqrt()


def _exact_gradients(bundle: Bundle) -> Tensor:
    return _stacked([local_gradient(parameter) for parameter in bundle]).to(_exact_dtype(bundle[0]))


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
