"""Who attends to whom, described in memory that is linear in the sequence length."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """Everything about an attention call except the queries, keys and values.

    A score is `softcap * tanh(scale * q·k / softcap) + bias`. `causal`, `window` and `documents` are for
    self-attention, where query i and key i are the same token.
    """

    scale: float
    causal: bool = False
    window: int | None = None  # a causal query sees this many keys, itself included
    softcap: float | None = None
    dropout: float = 0.0
    # [heads, queries + keys - 1]; query i and key j use column j - i + queries - 1
    bias: Tensor | None = None
    key_mask: Tensor | None = None  # [batch, keys], bool, false for padding
    documents: Tensor | None = None  # [batch, length], never decreasing; tokens see only their own number


def masked_score(dtype: torch.dtype) -> float:
    """What is added to a hidden key's score.

    It is finite, as in transformers, so a query that sees no key averages all values and gives no NaN. It
    also stays finite when a float64 score passes through a float32 softmax.
    """
    return max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)


def visible_keys(pattern: Pattern, rows: range, columns: range, device: torch.device) -> Tensor | None:
    """The keys that each of these queries sees: bool [batch or 1, 1, rows or 1, columns], or None for all."""
    conditions = []
    if pattern.causal:
        distance = _positions(rows, device)[:, None] - _positions(columns, device)
        conditions.append((distance >= 0)[None])
        if pattern.window is not None:
            conditions.append((distance < pattern.window)[None])
    if pattern.key_mask is not None:
        conditions.append(pattern.key_mask[:, None, columns.start : columns.stop])
    if pattern.documents is not None:
        of_query = pattern.documents[:, rows.start : rows.stop, None]
        conditions.append(of_query == pattern.documents[:, None, columns.start : columns.stop])
    if not conditions:
        return None
    visible = conditions[0]
    for condition in conditions[1:]:
        visible = visible & condition
    return visible[:, None]


def key_spans(pattern: Pattern, queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Padding aside, query i sees keys first[b, i] <= j < stop[b, i]. Both are [batch or 1, queries]."""
    index = _positions(range(queries), device)[None]
    stop = index + 1 if pattern.causal else torch.full_like(index, keys)
    first = torch.zeros_like(index) if pattern.window is None else (stop - pattern.window).clamp(min=0)
    if pattern.documents is not None:
        documents = pattern.documents.contiguous()
        first = first.maximum(torch.searchsorted(documents, documents, out_int32=True))
        stop = stop.minimum(torch.searchsorted(documents, documents, out_int32=True, right=True))
    return first, stop


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, masked_score(dtype))


def expand_bias(bias: Tensor, rows: range, columns: range, queries: int) -> Tensor:
    """The bias of these queries and keys, [heads, rows, columns], out of `queries` queries in all.

    Reading repeated rows back one column short shifts each against the last. Unlike indexing, this has a sum
    as its gradient and not a scatter, which is slow on every device.
    """
    heads, height = bias.shape[0], len(rows)
    width = height + len(columns) - 1
    first = columns.start - rows.stop + queries
    offsets = torch.nn.functional.pad(bias[:, first : first + width], (0, 1))
    repeated = offsets[:, None].expand(heads, height, width + 1).reshape(heads, -1)
    shifted = repeated[:, height - 1 : height - 1 + height * width].reshape(heads, height, width)
    return shifted[:, :, : len(columns)]


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Give grouped keys or values one head for each query head."""
    batch, groups, length, width = tensor.shape
    if groups == heads:
        return tensor
    return tensor[:, :, None].expand(batch, groups, heads // groups, length, width).flatten(1, 2)


def _positions(span: range, device: torch.device) -> Tensor:
    return torch.arange(span.start, span.stop, device=device, dtype=torch.int32)
