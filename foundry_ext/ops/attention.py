"""Exact attention with biases, soft-caps, windows and document masks, on the best kernel for the tensors."""

import torch
from torch import Tensor

from foundry_ext.ops.attention_chunked import chunked_attention
from foundry_ext.ops.attention_pattern import Pattern


def attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """Tensors are [batch, heads, length, width]; keys and values may have fewer heads, which are shared."""
    query, key, value, pattern = prepare(query, key, value, pattern)
    return chunked_attention(query, key, value, pattern)


def prepare(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern
) -> tuple[Tensor, Tensor, Tensor, Pattern]:
    """Check the call, apply autocast and drop a window that hides nothing."""
    queries, keys = query.shape[2], key.shape[2]
    if (pattern.causal or pattern.documents is not None) and queries != keys:
        raise ValueError(f"Causal and document masks need as many queries as keys, not {queries} and {keys}.")
    if pattern.window is not None and not pattern.causal:
        raise ValueError("A sliding window needs causal attention.")
    if pattern.bias is not None and pattern.bias.shape != (query.shape[1], queries + keys - 1):
        raise ValueError(
            f"The position bias has shape {tuple(pattern.bias.shape)}, but {query.shape[1]} heads, {queries} "
            f"queries and {keys} keys need {(query.shape[1], queries + keys - 1)}. Under tensor parallelism, "
            "split the bias table by head."
        )
    if pattern.window is not None and pattern.window >= keys:
        pattern = pattern._replace(window=None)
    # Under autocast a rotary embedding hands over float32 queries and keys beside bfloat16 values.
    device_type = query.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and value.dtype != torch.float64:
        value = value.to(torch.get_autocast_dtype(device_type))
    return query.to(value.dtype), key.to(value.dtype), value, pattern
