"""Exact attention with biases, soft-caps, windows and document masks, on the best kernel for the tensors."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from foundry_ext.ops.attention.chunked import chunked_attention, plain_kernel, sdpa_kernel
from foundry_ext.ops.attention.cpu import cpu_attention, cpu_kernel_is_available
from foundry_ext.ops.attention.gpu import gpu_kernel
from foundry_ext.ops.attention.pattern import Pattern, repeat_heads


def attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """Tensors are [batch, heads, length, width]; keys and values may have fewer heads, which are shared.

    A query that sees no key gets a finite result, which differs from kernel to kernel.
    """
    query, key, value, pattern = prepare(query, key, value, pattern)
    device_type = query.device.type
    if device_type == "cpu" and query.numel() and key.numel() and cpu_kernel_is_available():
        return cpu_attention(query, key, value, pattern)
    if device_type == "cuda" and (kernel := gpu_kernel(query, key, value, pattern)) is not None:
        return kernel(query, key, value, pattern)
    return sdpa_attention(query, key, value, pattern)


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """One call of PyTorch's SDPA if its mask has no query dimension, or else one for each chunk."""
    if pattern.softcap is not None:
        return chunked_attention(query, key, value, pattern, plain_kernel)
    masks_by_query = any(
        each is not None for each in (pattern.window, pattern.documents, pattern.shared_from)
    )
    if pattern.bias is not None or masks_by_query or (pattern.causal and pattern.key_mask is not None):
        return chunked_attention(query, key, value, pattern, sdpa_kernel)
    mask = None if pattern.key_mask is None else pattern.key_mask[:, None, None]
    # Not `enable_gqa`, which most of SDPA's fused kernels lack: it would fall back to the quadratic one.
    key, value = repeat_heads(key, query.shape[1]), repeat_heads(value, query.shape[1])
    return F.scaled_dot_product_attention(
        query, key, value, mask, pattern.dropout, pattern.causal, scale=pattern.scale
    )


def prepare(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern
) -> tuple[Tensor, Tensor, Tensor, Pattern]:
    """Check the call, apply autocast and drop a window that hides nothing."""
    _check(query, key, value, pattern)
    reaches_end = pattern.lookahead is None or pattern.lookahead + 1 >= query.shape[2]
    if pattern.window is not None and pattern.window >= query.shape[2] and reaches_end:
        pattern = replace(pattern, window=None, lookahead=None)
    return *autocast_states(query, key, value), pattern


def autocast_states(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast a rotary embedding hands over float32 queries and keys beside bfloat16 values."""
    device_type = query.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and value.dtype != torch.float64:
        value = value.to(torch.get_autocast_dtype(device_type))
    return query.to(value.dtype), key.to(value.dtype), value


def _check(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> None:
    """The CPU kernel trusts these shapes with raw pointers."""
    batch, heads, queries, width = query.shape
    key_batch, key_heads, keys, key_width = key.shape
    if (batch, width) != (key_batch, key_width) or key.shape[:3] != value.shape[:3] or heads % key_heads:
        shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
        raise ValueError(f"Queries, keys and values of shapes {shapes} don't fit together.")
    if pattern.shared_from is not None:
        if not pattern.causal or pattern.bias is not None or not queries == pattern.shared_from < keys:
            raise ValueError("Shared keys follow the causal queries' own keys, and take no position bias.")
    elif pattern.keys_ahead is not None and queries != keys:
        raise ValueError(f"Causal masks and windows need as many queries as keys, not {queries} and {keys}.")
    if pattern.window is not None and (pattern.window < 1 or pattern.keys_ahead is None):
        raise ValueError(f"A window must be positive and causal, or have a lookahead, not {pattern.window}.")
    if pattern.lookahead is not None and (pattern.lookahead < 0 or pattern.causal or pattern.window is None):
        raise ValueError("A lookahead is for a window that isn't causal, and can't be negative.")
    if pattern.documents is not None:
        of_query = pattern.documents if pattern.query_documents is None else pattern.query_documents
        if of_query.shape != (len(pattern.documents), queries):
            raise ValueError(f"Documents of shape {tuple(of_query.shape)} don't fit {queries} queries.")
    if not 0 <= pattern.dropout <= 1:
        raise ValueError(f"Attention dropout must be between 0 and 1, not {pattern.dropout}.")
    if pattern.softcap is not None and pattern.softcap <= 0:
        raise ValueError(f"An attention soft-cap must be positive or None, not {pattern.softcap}.")
    for mask in (pattern.key_mask, pattern.documents):
        if mask is not None and (mask.shape[1:] != (keys,) or mask.shape[0] not in (1, batch)):
            raise ValueError(f"An attention mask of shape {tuple(mask.shape)} should be {(batch, keys)}.")
    if pattern.bias is not None and pattern.bias.shape != (heads, queries + keys - 1):
        raise ValueError(
            f"The position bias has shape {tuple(pattern.bias.shape)}, but {heads} heads, {queries} queries "
            f"and {keys} keys need {(heads, queries + keys - 1)}. Under tensor parallelism, split the bias "
            "table by head."
        )
