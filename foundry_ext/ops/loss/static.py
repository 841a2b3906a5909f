"""The fused loss for XLA: fixed shapes, no host reads, and the batch dimension left whole for SPMD."""

import math

import torch
from torch import Tensor

from foundry_ext.ops.loss.terms import IGNORE_INDEX, Gradients, Objective

LOGITS_PER_SLICE = 2**26
MOST_SLICES = 16  # The loop is unrolled into the graph, and compile time grows with it.


def sweep_static(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    objective: Objective,
    wanted: tuple[bool, bool, bool],
) -> tuple[tuple[Tensor, ...], Gradients]:
    """(cross-entropy, z-loss, correct, count) and the wanted gradients, a slice of time at a time."""
    exact, product, softcap = objective.exact_dtype, objective.product_dtype, objective.softcap
    vocabulary, length = len(weight), targets.shape[1]
    slices = min(max(2, math.ceil(targets.numel() * vocabulary / LOGITS_PER_SLICE)), MOST_SLICES)
    step = math.ceil(length / slices)
    weight = weight.to(product)
    ids = torch.arange(vocabulary, device=hidden.device)
    cross_entropy, squares, correct = (hidden.new_zeros((), dtype=exact) for _ in range(3))
    hidden_parts: list[Tensor] = []
    of_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] else None
    of_bias = torch.zeros_like(ids, dtype=exact) if wanted[2] else None

    for start in range(0, length, step):
        labels = targets[:, start : start + step]
        counted = labels != IGNORE_INDEX
        # Zeroed so that a NaN at an ignored position stays out of the weight's gradient.
        states = hidden[:, start : start + step].masked_fill(~counted[..., None], 0).to(product)
        logits = torch.einsum("btd,vd->btv", states, weight).to(exact)
        if bias is not None:
            logits = logits + bias.to(exact)
        correct = correct + (logits.argmax(-1) == labels).to(exact).sum()
        if softcap is not None:
            squashed = torch.tanh(logits / softcap)
            logits = squashed * softcap
        log_sum = logits.logsumexp(-1)
        # A comparison, unlike a gather, needs no communication when the vocabulary is sharded.
        is_target = labels[..., None] == ids
        losses = log_sum - logits.masked_fill(~is_target, 0).sum(-1)
        # Raising an error would need a host read, so a label outside the vocabulary gives NaN.
        losses = losses.masked_fill((labels < 0) | (labels >= vocabulary), math.nan)
        cross_entropy = cross_entropy + losses.masked_fill(~counted, 0).sum()
        squares = squares + (log_sum * log_sum).masked_fill(~counted, 0).sum()
        if not any(wanted):
            continue

        of_logits = (logits - log_sum[..., None]).exp() * objective.probability_scale(log_sum)[..., None]
        of_logits = of_logits - is_target.to(exact) * objective.cross_entropy_scale
        if softcap is not None:
            of_logits = of_logits * (1 - squashed * squashed)
        of_logits = of_logits.masked_fill(~counted[..., None], 0)
        if of_bias is not None:
            of_bias = of_bias + of_logits.sum((0, 1))
        of_logits = of_logits.to(product)
        if wanted[0]:
            hidden_parts.append(torch.einsum("btv,vd->btd", of_logits, weight))
        if of_weight is not None:
            of_weight = of_weight + torch.einsum("btv,btd->vd", of_logits, states).to(exact)

    sums = cross_entropy, objective.z_loss * squares, correct, (targets != IGNORE_INDEX).to(exact).sum()
    return sums, (torch.cat(hidden_parts, dim=1) if wanted[0] else None, of_weight, of_bias)
