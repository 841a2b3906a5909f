"""The output head, cross-entropy and z-loss in one pass that never holds all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foundry_ext.ops.loss.static import sweep_static
from foundry_ext.ops.loss.terms import IGNORE_INDEX, Gradients, Objective, VocabShard
from foundry_ext.ops.loss.tiled import sweep_tiled

__all__ = ["IGNORE_INDEX", "HeadLoss", "VocabShard", "head_loss"]


class HeadLoss(NamedTuple):
    """Sums over the counted tokens, as 0-d fp32 tensors (float64 for float64 input)."""

    total: Tensor
    cross_entropy: Tensor
    z_loss: Tensor
    correct: Tensor
    count: Tensor  # type: ignore[assignment]  # hides tuple.count


@torch.compiler.disable  # Tracing would unroll the loop over tiles, anew for every count of labels.
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    z_loss: float,
    softcap: float | None = None,
    bias: Tensor | None = None,
    shard: VocabShard | None = None,
) -> HeadLoss:
    """Score `hidden` [batch, time, width] against `targets` [batch, time] through a linear head.

    The logits are `hidden @ weight.T + bias`, then `softcap * tanh(logits / softcap)`. Targets of -100
    are ignored. The z-loss is `z_loss * logsumexp(logits) ** 2`. Matrix products obey autocast.

    The gradients of `total` are made along with the loss, while each block of logits is at hand, so
    its first backward pass only scales them. Any other backward pass computes the logits again.
    """
    _check_arguments(hidden, weight, targets, z_loss, softcap, bias, shard)
    device = hidden.device.type
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    # float16 gradients are only in range once the loss scale is in them, and backward brings that.
    ahead = torch.is_grad_enabled() and dtype != torch.float16
    objective = Objective(float(z_loss), softcap, dtype, shard)
    return HeadLoss(*_HeadLoss.apply(hidden, weight, bias, targets.long(), objective, ahead))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        objective: Objective,
        ahead: bool,
    ) -> tuple[Tensor, ...]:
        wanted = ctx.needs_input_grad[:3] if ahead else (False, False, False)
        sums, gradients = _sweep(hidden, weight, bias, targets, objective, wanted)
        cross_entropy, z_loss, correct, count = sums
        ctx.objective = objective
        ctx.gradients = gradients if ahead else None
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.set_materialize_grads(False)  # None tells backward that a term wasn't used.
        ctx.mark_non_differentiable(correct, count)
        return cross_entropy + z_loss, cross_entropy, z_loss, correct, count

    @staticmethod
    def backward(
        ctx: Any, of_total: Tensor | None, of_cross_entropy: Tensor | None, of_z_loss: Tensor | None, *_: Any
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The fused loss has no second derivative. Call backward without create_graph=True, "
                "or compute the loss from the logits."
            )
        hidden, weight, bias, targets = ctx.saved_tensors
        # Scaled in place and then owned by autograd, so they can serve only one backward pass.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is not None and of_total is not None and of_cross_entropy is None and of_z_loss is None:
            scale = of_total
        else:
            del gradients
            objective = ctx.objective._replace(
                cross_entropy_scale=_add(of_total, of_cross_entropy), z_loss_scale=_add(of_total, of_z_loss)
            )
            _sums, gradients = _sweep(hidden, weight, bias, targets, objective, ctx.needs_input_grad[:3])
            scale = None
        results = []
        for gradient, source in zip(gradients, (hidden, weight, bias), strict=True):
            if gradient is not None:
                gradient = gradient.to(source.dtype)
                if scale is not None:
                    _scale_in_place(gradient, scale)
            results.append(gradient)
        return (*results, None, None, None)


def _scale_in_place(gradient: Tensor, scale: Tensor) -> None:
    if gradient.dtype == scale.dtype or gradient.device.type == "cpu":
        gradient.mul_(scale)
    elif gradient.device.type == "xla":
        gradient.copy_(gradient.to(scale.dtype) * scale)
    else:
        # CUDA rounds a 0-d tensor to the other operand's type, which would bias every bf16 element alike.
        gradient.mul_(scale.item())


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | float:
    return sum((term for term in (first, second) if term is not None), 0.0)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    objective: Objective,
    wanted: tuple[bool, bool, bool],
) -> tuple[tuple[Tensor, ...], Gradients]:
    device = hidden.device.type
    sweep = sweep_static if device == "xla" else sweep_tiled
    with torch.autocast(device, enabled=False):
        return sweep(hidden, weight, bias, targets, objective, wanted)


def _check_arguments(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    z_loss: float,
    softcap: float | None,
    bias: Tensor | None,
    shard: VocabShard | None,
) -> None:
    if hidden.ndim != 3 or weight.ndim != 2 or hidden.shape != (*targets.shape, weight.shape[1]):
        raise ValueError(
            "head_loss needs hidden [batch, time, width], weight [vocabulary, width] and targets "
            f"[batch, time], but got {list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"The bias must have shape [{len(weight)}], not {list(bias.shape)}.")
    if targets.is_floating_point():
        raise ValueError(f"Targets must be integer token ids, not {targets.dtype}.")
    if not z_loss >= 0:
        raise ValueError(f"z_loss must be 0 or more, not {z_loss}.")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be above 0, or None for no cap, not {softcap}.")
    if shard is not None and hidden.device.type == "xla":
        raise ValueError("On XLA the compiler shards the vocabulary: pass the whole weight and no shard.")
