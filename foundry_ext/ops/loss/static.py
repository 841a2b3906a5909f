"""The fused loss for XLA: fixed shapes, no host reads, and a sharding that is chosen, not inferred."""

import math

import torch
from torch import Tensor

from foundry_ext.ops.loss.terms import IGNORE_INDEX, Gradients, LossOptions, Sums
from foundry_ext.ops.observers import observers

LOGITS_PER_SLICE = 2**28  # on one device
MOST_SLICES = 16  # The loop is unrolled into the graph, and compile time grows with it.


def slice_count(logits_per_device: float) -> int:
    return min(math.ceil(logits_per_device / LOGITS_PER_SLICE), MOST_SLICES)


def static_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: LossOptions,
    needs_grad: tuple[bool, bool, bool],
) -> tuple[Sums, Gradients]:
    """The loss and its gradients, a slice of the sequence at a time."""
    if options.shard is not None:
        raise ValueError("On XLA the compiler shards the vocabulary: pass the whole weight and no shard.")
    accum, dtype, softcap = options.accum_dtype, options.matmul_dtype, options.softcap
    vocabulary, (rows, length) = len(weight), targets.shape
    devices, mark = options.choose_partition(rows, length, vocabulary)
    step = math.ceil(length / slice_count(rows * length * vocabulary / devices))
    weight = mark(weight.to(dtype), "vd")
    # Zeroed so that a NaN at an ignored position stays out of the weight's gradient.
    hidden = mark(hidden.masked_fill((targets == IGNORE_INDEX)[..., None], 0).to(dtype), "btd")
    targets = mark(targets.clamp(IGNORE_INDEX - 1, vocabulary).int(), "bt")
    ids = mark(torch.arange(vocabulary, device=hidden.device, dtype=torch.int32), "v")
    cross_entropy, squares, correct = (hidden.new_zeros((), dtype=accum) for _ in range(3))
    hidden_parts: list[Tensor] = []
    grad_weight = torch.zeros_like(weight, dtype=accum) if needs_grad[1] else None
    grad_bias = torch.zeros_like(ids, dtype=accum) if needs_grad[2] else None

    def capped(logits: Tensor) -> Tensor:
        return logits if softcap is None else torch.tanh(logits * (1 / softcap)) * softcap

    for start in range(0, length, step):
        labels, states = targets[:, start : start + step], hidden[:, start : start + step]
        counted = labels != IGNORE_INDEX
        raw = mark(torch.einsum("btd,vd->btv", states, weight), "btv").to(accum)
        if bias is not None:
            raw = raw + bias.to(accum)
        # The maximum is fused into the matmul, and the three reductions that need it into one further pass.
        largest = raw.amax(-1, keepdim=True)
        logits, peak = capped(raw), capped(largest)
        # A comparison, unlike a gather, needs no communication when the vocabulary is sharded.
        is_target = labels[..., None] == ids
        log_z = (logits - peak).exp().sum(-1).log() + peak[..., 0]
        for observer in observers:
            observer.see_head(log_z, counted)
        losses = log_z - capped(raw.masked_fill(~is_target, 0).sum(-1))
        predicted = ids.expand_as(raw).masked_fill(raw != largest, vocabulary).amin(-1)
        correct = correct + (predicted == labels).to(accum).sum()
        # Raising an error would need a host read, so a label outside the vocabulary gives NaN.
        losses = losses.masked_fill((labels < 0) | (labels >= vocabulary), math.nan)
        cross_entropy = cross_entropy + losses.masked_fill(~counted, 0).sum()
        squares = squares + (log_z * log_z).masked_fill(~counted, 0).sum()
        if not any(needs_grad):
            continue

        scale = options.probability_scale(log_z).masked_fill(~counted, 0)
        grad_logits = (logits - log_z[..., None]).exp() * scale[..., None]
        grad_logits = torch.where(is_target, grad_logits - options.cross_entropy_scale, grad_logits)
        if softcap is not None:
            grad_logits = grad_logits * (1 - (logits * logits) * softcap**-2)
        if grad_bias is not None:
            grad_bias = grad_bias + grad_logits.sum((0, 1))
        grad_logits = mark(grad_logits.to(dtype), "btv")
        if needs_grad[0]:
            hidden_parts.append(torch.einsum("btv,vd->btd", grad_logits, weight))
        if grad_weight is not None:
            grad_weight = grad_weight + torch.einsum("btv,btd->vd", grad_logits, states).to(accum)

    grad_hidden = torch.cat(hidden_parts, dim=1) if needs_grad[0] else None
    return (cross_entropy, squares, correct), (grad_hidden, grad_weight, grad_bias)
