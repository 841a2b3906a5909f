"""Who attends to whom, described in memory that is linear in the sequence length."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """Everything about an attention call except the queries, keys and values.

    A score is `softcap * tanh(scale * q·k / softcap) + bias`. `causal`, `window` and `lookahead` are for
    self-attention, where query i and key i are the same token.
    """

    scale: float
    causal: bool = False
    window: int | None = None  # a query sees this many keys up to its own, which is included
    softcap: float | None = None
    dropout: float = 0.0
    # [heads, queries + keys - 1]; query i and key j use column j - i + queries - 1
    bias: Tensor | None = None
    key_mask: Tensor | None = None  # [batch, keys], bool, false for padding
    documents: Tensor | None = None  # [batch, length], never decreasing; tokens see only their own number
    query_documents: Tensor | None = None  # [batch, queries], where the keys aren't the queries' own tokens
    lookahead: int | None = None  # in a window that isn't causal, a query sees this many keys after its own
    # The keys from here on are an encoder's. They are seen whatever the order and the window, and their
    # `documents` count from the start again.
    shared_from: int | None = None

    @property
    def keys_ahead(self) -> int | None:
        """How many keys after its own a query sees. None is all."""
        return 0 if self.causal else self.lookahead

    @property
    def needs_general_kernel(self) -> bool:
        """Whether only the CPU's kernel and the chunked path can take it."""
        return self.query_documents is not None or self.shared_from is not None


def masked_score(dtype: torch.dtype) -> float:
    """What is added to a hidden key's score.

    It is finite, as in transformers, so a query that sees no key averages all values and gives no NaN. It
    also stays finite when a float64 score passes through a float32 softmax.
    """
    return max(torch.finfo(dtype).min, torch.finfo(torch.float32).min)


def visible_keys(pattern: Pattern, rows: range, columns: range, device: torch.device) -> Tensor | None:
    """The keys that each of these queries sees: bool [batch or 1, 1, rows or 1, columns], or None for all."""
    conditions = []
    if pattern.keys_ahead is not None:
        distance = _positions(rows, device)[:, None] - _positions(columns, device)
        is_near = distance >= -pattern.keys_ahead
        if pattern.window is not None:
            is_near = is_near & (distance < pattern.window)
        if pattern.shared_from is not None:
            is_near = is_near | (_positions(columns, device) >= pattern.shared_from)
        conditions.append(is_near[None])
    if pattern.key_mask is not None:
        conditions.append(pattern.key_mask[:, None, columns.start : columns.stop])
    if pattern.documents is not None:
        of_query = _query_documents(pattern)[:, rows.start : rows.stop : rows.step, None]
        conditions.append(of_query == pattern.documents[:, None, columns.start : columns.stop])
    if not conditions:
        return None
    visible = conditions[0]
    for condition in conditions[1:]:
        visible = visible & condition
    return visible[:, None]


def key_spans(pattern: Pattern, queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Padding aside, query i sees the keys first[b, s, i] <= j < stop[b, s, i] of two spans s.

    Both are [batch or 1, 2, queries]. The second span lies in the shared keys, and is empty without them.
    """
    index = _positions(range(queries), device)[None]
    shared_from = keys if pattern.shared_from is None else pattern.shared_from
    firsts, stops = [], []
    for start, end in ((0, shared_from), (shared_from, keys)):
        if pattern.documents is None:
            firsts.append(torch.full_like(index, start))
            stops.append(torch.full_like(index, end))
        else:
            of_key = pattern.documents[:, start:end].contiguous()
            of_query = _query_documents(pattern).contiguous()
            firsts.append(start + torch.searchsorted(of_key, of_query, out_int32=True))
            stops.append(start + torch.searchsorted(of_key, of_query, out_int32=True, right=True))
    if pattern.window is not None:
        firsts[0] = firsts[0].maximum(index + 1 - pattern.window)
    if pattern.keys_ahead is not None:
        stops[0] = stops[0].minimum(index + 1 + pattern.keys_ahead)
    return torch.stack(firsts, dim=1), torch.stack(stops, dim=1)


def _query_documents(pattern: Pattern) -> Tensor:
    assert pattern.documents is not None
    return pattern.documents if pattern.query_documents is None else pattern.query_documents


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
    return torch.arange(span.start, span.stop, span.step, device=device, dtype=torch.int32)
