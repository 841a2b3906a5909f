"""Attention from ordinary tensor operations, a chunk of queries at a time.

Shapes are static, nothing is read on the host and the batch dimension is left whole, so it suits any device.
With more than one chunk, each is recomputed in the backward pass, which keeps memory linear in the length.
"""

from __future__ import annotations  # Dynamo would evaluate the nested function's

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foundry_ext.ops.attention.pattern import (
    Pattern,
    additive_mask,
    expand_bias,
    repeat_heads,
    visible_keys,
)

CHUNK, CPU_CHUNK = 1024, 256
# Fused kernels want a head width that is a multiple of eight.
_EXTRA_CHANNELS = 8

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Pattern], Tensor]


def plain_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, visible: Tensor | None, pattern: Pattern
) -> Tensor:
    """The definition, written out."""
    # einsum, because XLA lowers matmul by merging the batch and head dimensions, which SPMD shards apart.
    scores = torch.einsum("bhqd,bhkd->bhqk", query, key)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * pattern.scale
    if pattern.softcap is not None:
        scores = torch.tanh(scores / pattern.softcap) * pattern.softcap
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = scores + additive_mask(visible, scores.dtype)
    weights = F.dropout(scores.softmax(-1).to(value.dtype), pattern.dropout)
    return torch.einsum("bhqk,bhkd->bhqd", weights, value)


def sdpa_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, visible: Tensor | None, pattern: Pattern
) -> Tensor:
    """PyTorch's fused attention, which has no soft-cap."""
    mask = None if bias is None else bias[None].to(query.dtype).contiguous()
    if visible is not None:
        # A boolean mask makes a query that sees no key give zeros; a finite one would spoil its gradient,
        # which the fused kernels rebuild from a log-sum-exp.
        mask = visible if mask is None else mask.masked_fill(~visible, float("-inf"))
    return F.scaled_dot_product_attention(query, key, value, mask, pattern.dropout, scale=pattern.scale)


def chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    kernel: Kernel = plain_kernel,
    recompute: Callable[..., Tensor] | None = None,
) -> Tensor:
    """`recompute(function, *tensors)` replaces torch's activation checkpointing where that doesn't work."""
    heads, queries = query.shape[1:3]
    keys, value_width = value.shape[2:]
    chunk = CPU_CHUNK if query.device.type == "cpu" else CHUNK
    if kernel is sdpa_kernel and pattern.bias is not None and pattern.key_mask is not None:
        query, key, value = _with_padding_channel(query, key, value, pattern.key_mask, pattern.scale)
        pattern = replace(pattern, key_mask=None)
    key, value = repeat_heads(key, heads), repeat_heads(value, heads)

    def attend(
        rows: range, spans: list[range], query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
    ) -> Tensor:
        masks = [visible_keys(pattern, rows, span, query.device) for span in spans]
        return kernel(
            query,
            _joined([key[:, :, span.start : span.stop] for span in spans], dim=2),
            _joined([value[:, :, span.start : span.stop] for span in spans], dim=2),
            None if bias is None else expand_bias(bias, rows, spans[0], queries),
            None if masks[0] is None else _joined([mask for mask in masks if mask is not None], dim=3),
            pattern,
        )

    recompute = recompute or partial(checkpoint, use_reentrant=False)
    tensors = (query, key, value, pattern.bias)
    trains = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in tensors
    )
    outputs = []
    for start in range(0, queries, chunk):
        rows = range(start, min(start + chunk, queries))
        first = 0 if pattern.window is None else max(0, start - pattern.window + 1)
        stop = keys if pattern.keys_ahead is None else min(rows.stop + pattern.keys_ahead, queries)
        shared = [] if pattern.shared_from is None else [range(pattern.shared_from, keys)]
        function = partial(attend, rows, [range(first, stop), *shared])
        inputs = (query[:, :, rows.start : rows.stop], key, value, pattern.bias)
        outputs.append(recompute(function, *inputs) if trains and queries > chunk else function(*inputs))
    return _joined(outputs, dim=2)[..., :value_width]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _with_padding_channel(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Hide padding through the dot product, so that SDPA's mask is the bias alone, with no batch dimension.

    The new channels are one in every query, and zero in a real key or very negative in a padded one.
    """
    penalty = (~key_mask).to(key.dtype) * (-1e4 / _EXTRA_CHANNELS / scale)
    channels = penalty[:, None, :, None].expand(*key.shape[:3], _EXTRA_CHANNELS)
    extra = (0, _EXTRA_CHANNELS)
    return F.pad(query, extra, value=1.0), torch.cat([key, channels], dim=-1), F.pad(value, extra)
