"""The output head, cross-entropy and z-loss in one pass that never holds all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foundry_ext.ops.loss.static import static_loss
from foundry_ext.ops.loss.terms import (
    IGNORE_INDEX,
    ChoosePartition,
    Gradients,
    LossOptions,
    Sums,
    VocabShard,
    unpartitioned,
)
from foundry_ext.ops.loss.tiled import tiled_loss

__all__ = ["HeadLoss", "VocabShard", "head_loss"]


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
    choose_partition: ChoosePartition = unpartitioned,
) -> HeadLoss:
    """Score `hidden` [batch, time, width] against `targets` [batch, time] through a linear head.

    The logits are `hidden @ weight.T + bias`, then `softcap * tanh(logits / softcap)`. Targets of -100
    are ignored. The z-loss is `z_loss * logsumexp(logits) ** 2`. The matmuls obey autocast.

    The gradients of `total` are made along with the loss, while each block of logits is at hand, so
    its first backward pass only scales them. Any other backward pass computes the logits again.
    """
    _check_arguments(hidden, weight, targets, z_loss, softcap, bias)
    device = hidden.device.type
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    # float16 gradients can underflow without the loss scale, which is only known in the backward pass.
    precompute = torch.is_grad_enabled() and dtype != torch.float16
    options = LossOptions(float(z_loss), softcap, dtype, shard, choose_partition)
    return HeadLoss(*_HeadLoss.apply(hidden, weight, bias, targets.long(), options, precompute))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: LossOptions,
        precompute: bool,
    ) -> tuple[Tensor, ...]:
        needs_grad = ctx.needs_input_grad[:3] if precompute else (False, False, False)
        sums, gradients = _loss_and_gradients(hidden, weight, bias, targets, options, needs_grad)
        cross_entropy, squares, correct = sums
        z_loss, count = options.z_loss * squares, (targets != IGNORE_INDEX).to(correct.dtype).sum()
        ctx.options = options
        ctx.gradients = gradients if precompute else None
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.set_materialize_grads(False)  # None tells backward that a term wasn't used.
        ctx.mark_non_differentiable(correct, count)
        return cross_entropy + z_loss, cross_entropy, z_loss, correct, count

    @staticmethod
    def backward(
        ctx: Any,
        grad_total: Tensor | None,
        grad_cross_entropy: Tensor | None,
        grad_z_loss: Tensor | None,
        *_: Any,
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The fused loss has no second derivative. Call backward without create_graph=True, "
                "or compute the loss from the logits."
            )
        hidden, weight, bias, targets = ctx.saved_tensors
        # The precomputed gradients are scaled in place and handed to autograd, so they serve only once.
        gradients, ctx.gradients = ctx.gradients, None
        if (
            gradients is not None
            and grad_total is not None
            and grad_cross_entropy is None
            and grad_z_loss is None
        ):
            scale = grad_total
        else:
            del gradients
            options = ctx.options._replace(
                cross_entropy_scale=_add(grad_total, grad_cross_entropy),
                z_loss_scale=_add(grad_total, grad_z_loss),
            )
            _sums, gradients = _loss_and_gradients(
                hidden, weight, bias, targets, options, ctx.needs_input_grad[:3]
            )
            scale = None
        results = []
        for gradient, source in zip(gradients, (hidden, weight, bias), strict=True):
            if gradient is not None:
                gradient = gradient.to(source.dtype)
                if scale is not None:
                    # CUDA would round a 0-d scale to bf16 first, and so bias every element the same way.
                    gradient.mul_(scale if gradient.is_cpu else scale.view(1))
            results.append(gradient)
        return (*results, None, None, None)


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | float:
    return sum((term for term in (first, second) if term is not None), 0.0)


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: LossOptions,
    needs_grad: tuple[bool, bool, bool],
) -> tuple[Sums, Gradients]:
    device = hidden.device.type
    loss = static_loss if device == "xla" else tiled_loss
    with torch.autocast(device, enabled=False):
        return loss(hidden, weight, bias, targets, options, needs_grad)


def _check_arguments(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    z_loss: float,
    softcap: float | None,
    bias: Tensor | None,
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
