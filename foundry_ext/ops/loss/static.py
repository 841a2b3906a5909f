"""The fused loss for XLA: fixed shapes, no host reads, and the batch dimension left whole for SPMD."""

import math

import torch
from torch import Tensor

from foundry_ext.ops.loss.terms import IGNORE_INDEX, Gradients, LossOptions, Sums

LOGITS_PER_SLICE = 2**26
MOST_SLICES = 16  # The loop is unrolled into the graph, and compile time grows with it.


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
    vocabulary, length = len(weight), targets.shape[1]
    slices = min(max(2, math.ceil(targets.numel() * vocabulary / LOGITS_PER_SLICE)), MOST_SLICES)
    step = math.ceil(length / slices)
    weight = weight.to(dtype)
    ids = torch.arange(vocabulary, device=hidden.device)
    cross_entropy, squares, correct = (hidden.new_zeros((), dtype=accum) for _ in range(3))
    hidden_parts: list[Tensor] = []
    grad_weight = torch.zeros_like(weight, dtype=accum) if needs_grad[1] else None
    grad_bias = torch.zeros_like(ids, dtype=accum) if needs_grad[2] else None

    for start in range(0, length, step):
        labels = targets[:, start : start + step]
        counted = labels != IGNORE_INDEX
        # Zeroed so that a NaN at an ignored position stays out of the weight's gradient.
        states = hidden[:, start : start + step].masked_fill(~counted[..., None], 0).to(dtype)
        logits = torch.einsum("btd,vd->btv", states, weight).to(accum)
        if bias is not None:
            logits = logits + bias.to(accum)
        correct = correct + (logits.argmax(-1) == labels).to(accum).sum()
        if softcap is not None:
            tanh = torch.tanh(logits / softcap)
            logits = tanh * softcap
        log_z = logits.logsumexp(-1)
        # A comparison, unlike a gather, needs no communication when the vocabulary is sharded.
        is_target = labels[..., None] == ids
        losses = log_z - logits.masked_fill(~is_target, 0).sum(-1)
        # Raising an error would need a host read, so a label outside the vocabulary gives NaN.
        losses = losses.masked_fill((labels < 0) | (labels >= vocabulary), math.nan)
        cross_entropy = cross_entropy + losses.masked_fill(~counted, 0).sum()
        squares = squares + (log_z * log_z).masked_fill(~counted, 0).sum()
        if not any(needs_grad):
            continue

        grad_logits = (logits - log_z[..., None]).exp() * options.probability_scale(log_z)[..., None]
        grad_logits = grad_logits - is_target.to(accum) * options.cross_entropy_scale
        if softcap is not None:
            grad_logits = grad_logits * (1 - tanh * tanh)
        grad_logits = grad_logits.masked_fill(~counted[..., None], 0)
        if grad_bias is not None:
            grad_bias = grad_bias + grad_logits.sum((0, 1))
        grad_logits = grad_logits.to(dtype)
        if needs_grad[0]:
            hidden_parts.append(torch.einsum("btv,vd->btd", grad_logits, weight))
        if grad_weight is not None:
            grad_weight = grad_weight + torch.einsum("btv,btd->vd", grad_logits, states).to(accum)

    grad_hidden = torch.cat(hidden_parts, dim=1) if needs_grad[0] else None
    return (cross_entropy, squares, correct), (grad_hidden, grad_weight, grad_bias)
