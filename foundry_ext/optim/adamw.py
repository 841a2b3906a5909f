"""AdamW with Composer's decoupled decay, and AdamW scaled by each parameter's size."""

import math
from collections.abc import Sequence

import composer.optim
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from foundry_ext.optim.base import (
    Factors,
    Group,
    HostCountedOptimizer,
    Scalar,
    check_range,
    decoupled_decay,
)
from foundry_ext.optim.shards import (
    has_foreach_kernels,
    local,
    local_gradient,
    root_mean_square_of_each,
    root_mean_squares,
)

_WEIGHTS_AT_ONCE = 32


class _Adam(HostCountedOptimizer):
    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        return {name: torch.zeros_like(parameter) for name in _moment_names(group)}

    def _operands(self, parameter: Tensor, group: Group) -> list[Tensor]:
        """This rank's weight, gradient and moments."""
        moments = [local(self.state[parameter][name]) for name in _moment_names(group)]
        return [local(parameter), local_gradient(parameter), *moments]

    def adamw_factors(self, group: Group, step: int, decay: float) -> Sequence[float]:
        beta1, beta2 = group["betas"]
        return 1 - decay, group["lr"] / (1 - beta1**step), math.sqrt(1 - beta2**step)

    def adamw_update(
        self, parameters: list[Tensor], group: Group, step: int, factors: Factors, decay: float
    ) -> None:
        """A plain AdamW step, which also takes the share `decay` off each weight."""
        lr, (beta1, beta2) = group["lr"], group["betas"]
        operands = [self._operands(parameter, group) for parameter in parameters]
        # The fused kernel multiplies its decay by lr, which can't be undone when lr is 0.
        if all(map(_can_fuse, operands)) and (lr or not decay):
            _fused_step(operands, step, lr, group["betas"], group["eps"], decay / lr if decay else 0.0)
            return
        keep, size, correction = factors
        for weight, gradient, *moments in operands:
            mean, spread = _update_moments(gradient, moments, beta1, beta2)
            weight.copy_(weight * keep - size * mean / (spread / correction + group["eps"]))


# Composer files an optimizer's state and learning rate under the class's name, so the name stays.
class DecoupledAdamW(_Adam, composer.optim.DecoupledAdamW):
    """Composer's rule and state, in one fused pass over the parameters."""

    def factors(self, group: Group, step: int) -> Sequence[float]:
        return self.adamw_factors(group, step, decoupled_decay(group))

    def update(self, parameters: list[Tensor], group: Group, step: int, factors: Factors) -> None:
        self.adamw_update(parameters, group, step, factors, decoupled_decay(group))


class ScaledAdamW(_Adam):
    """AdamW whose step is relative to the parameter's size, as Adafactor's is. T5 pre-trains well with it.

    w -= lr × max(RMS(w), 0.001) × √(1 - β₂ᵗ) / (1 - β₁ᵗ) × m / (√v + eps), then w × (1 - lr × weight_decay).
    """

    SMALLEST_SCALE = 1e-3  # lets a parameter that starts at zero move

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        for group in self.param_groups:
            for name in ("lr", "eps", "weight_decay"):
                check_range(name, group[name], 0)
            if not isinstance(group["betas"], Sequence) or len(group["betas"]) != 2:
                raise ValueError(f"betas must be two numbers, such as [0.9, 0.999], not {group['betas']!r}.")
            for beta in group["betas"]:
                check_range("Each of betas", beta, 0, below=1)

    def factors(self, group: Group, step: int) -> Sequence[float]:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        return 1 - lr * group["weight_decay"], lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)

    def update(self, parameters: list[Tensor], group: Group, step: int, factors: Factors) -> None:
        lr, (beta1, beta2), eps = group["lr"], group["betas"], group["eps"]
        correction = math.sqrt(1 - beta2**step)
        keep, size = factors
        for parameter in (each for each in parameters if each in self.stacks):
            stack = self.stacks[parameter]
            weight, gradient, *moments = self._operands(parameter, group)
            mean, spread = _update_moments(gradient, moments, beta1, beta2)
            scale = root_mean_square_of_each(stack.split(weight)).clamp(min=self.SMALLEST_SCALE)
            change = stack.join(stack.split(mean / (spread + eps)) * (size * scale))
            weight.copy_((weight - change) * keep)

        parameters = [each for each in parameters if each not in self.stacks]
        if not parameters:
            return
        operands = [self._operands(parameter, group) for parameter in parameters]
        weights = [tensors[0] for tensors in operands]
        scales = torch._foreach_clamp_min(root_mean_squares(weights, parameters), self.SMALLEST_SCALE)
        if has_foreach_kernels(weights[0]) and all(map(_can_fuse, operands)):
            _scaled_steps_together(operands, scales, step, lr, group["betas"], eps / correction)
        else:
            for tensors, scale in zip(operands, scales, strict=True):
                weight, gradient, *moments = tensors
                if _can_fuse(tensors) and scale.dtype == torch.float32:  # as the kernel's lr must be
                    _fused_step([tensors], step, lr * scale, group["betas"], eps / correction, 0.0)
                else:
                    mean, spread = _update_moments(gradient, moments, beta1, beta2)
                    weight.copy_(weight - (size * scale) * mean / (spread + eps))
        if group["weight_decay"]:
            for weight in weights:
                weight.mul_(keep)


def _scaled_steps_together(
    operands: list[list[Tensor]],
    scales: Sequence[Tensor],
    step: int,
    lr: float,
    betas: Sequence[float],
    eps: float,
) -> None:
    """The fused kernel takes one rate, and on one weight it leaves most of a GPU idle.

    So it steps many weights' worth of zeros at once, and each result is scaled as it is added.
    """
    for first in range(0, len(operands), _WEIGHTS_AT_ONCE):
        some = slice(first, first + _WEIGHTS_AT_ONCE)
        from_zero = [[torch.empty_like(weight), *rest] for weight, *rest in operands[some]]
        torch._foreach_zero_([tensors[0] for tensors in from_zero])
        _fused_step(from_zero, step, lr, betas, eps, 0.0)
        for (weight, *_), (change, *_), scale in zip(operands[some], from_zero, scales[some], strict=True):
            weight.addcmul_(change, scale)


def _moment_names(group: Group) -> list[str]:
    return ["exp_avg", "exp_avg_sq"] + (["max_exp_avg_sq"] if group.get("amsgrad") else [])


def _can_fuse(operands: list[Tensor]) -> bool:
    # The CPU kernel walks raw memory without looking at strides.
    return all(tensor.device.type in ("cpu", "cuda") and tensor.is_contiguous() for tensor in operands)


def _fused_step(
    operands: list[list[Tensor]],
    step: int,
    lr: Scalar,
    betas: Sequence[float],
    eps: float,
    weight_decay: float,
) -> None:
    """torch.optim.AdamW's kernel, called directly because its wrapper keeps step counts on the device."""
    operands = [tensors for tensors in operands if tensors[0].numel()]  # An uneven shard can be empty.
    if not operands:
        return
    weights, gradients, means, squares, *maxima = map(list, zip(*operands, strict=True))
    steps = [torch.full((), step, dtype=torch.float32, device=weights[0].device)] * len(weights)
    torch._fused_adamw_(
        weights,
        gradients,
        means,
        squares,
        maxima[0] if maxima else [],
        steps,
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=bool(maxima),
        maximize=False,
    )


def _update_moments(
    gradient: Tensor, moments: list[Tensor], beta1: float, beta2: float
) -> tuple[Tensor, Tensor]:
    """The running mean and root mean square of the gradient, before bias correction."""
    mean, square, *maximum = moments
    # XLA checks the shapes of in-place arithmetic in Python, which takes longer than tracing it.
    mean.copy_((mean * beta1).add(gradient, alpha=1 - beta1))
    square.copy_((square * beta2).addcmul(gradient, gradient, value=1 - beta2))
    if maximum:
        square = maximum[0].copy_(torch.maximum(maximum[0], square))
    return mean, square.sqrt()
