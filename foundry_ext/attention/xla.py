"""Attention on XLA: Pallas flash attention on a TPU where it is exact, else static tensor operations."""

import functools
import importlib.util
import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.utils.checkpoint import checkpoint

from foundry_ext.config.layout import BATCH_AXES
from foundry_ext.ops.attention.chunked import chunked_attention
from foundry_ext.ops.attention.dispatch import prepare
from foundry_ext.ops.attention.pattern import Pattern, expand_bias, repeat_heads

_HEAD_AXIS = "tensor"
_LANES = 128


def xla_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    query, key, value, pattern = prepare(query, key, value, pattern)
    mesh = xs.get_global_mesh()
    if suits_pallas(query, value, pattern) and _splits_evenly(query, mesh) and _has_pallas():
        return pallas_attention(query, key, value, pattern, mesh)
    # torch's checkpoint fails on XLA. torch_xla's also adds a barrier, or XLA would keep the scores anyway.
    return chunked_attention(query, key, value, pattern, recompute=checkpoint)


def suits_pallas(query: Tensor, value: Tensor, pattern: Pattern) -> bool:
    """The kernel has no soft-cap, window or dropout, and gains nothing on less than one block of queries."""
    if pattern.softcap is not None or pattern.window is not None or pattern.dropout:
        return False
    # torch_xla computes the bias's gradient only together with the queries' gradient.
    if pattern.bias is not None and pattern.bias.requires_grad and not query.requires_grad:
        return False
    queries, width = query.shape[2:]
    width_fits = width == value.shape[3] and (width < _LANES or width % _LANES == 0)
    return width_fits and queries >= _LANES and query.dtype in (torch.float32, torch.bfloat16)


def pallas_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mesh: Any) -> Tensor:
    from torch_xla.experimental.custom_kernel import flash_attention

    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    more_queries, more_keys = padded_length(queries) - queries, padded_length(keys) - keys

    # A query sees the keys of its own segment. Padded keys get one that no query has.
    query_segments = key_segments = None
    if pattern.key_mask is not None or pattern.documents is not None or more_keys:
        # These derive from the inputs, so that they are sharded like them.
        query_segments, key_segments = (
            torch.zeros_like(states[:, 0, :, 0], dtype=torch.int32) for states in (query, key)
        )
        if pattern.documents is not None:
            query_segments = key_segments = key_segments + pattern.documents.int()
        if pattern.key_mask is not None:
            key_segments = key_segments.masked_fill(~pattern.key_mask, -1)
        query_segments = F.pad(query_segments, (0, more_queries))
        key_segments = F.pad(key_segments, (0, more_keys), value=-1)

    bias = None
    if pattern.bias is not None:
        # The kernel wants a bias for every batch row, and scales it along with the dot products.
        bias = expand_bias(pattern.bias / pattern.scale, range(queries), range(keys), queries)
        bias = F.pad(bias, (0, more_keys, 0, more_queries)).to(query.dtype).expand(batch, -1, -1, -1)

    output = flash_attention(
        F.pad(query, (0, 0, 0, more_queries)),
        *(F.pad(repeat_heads(states, heads), (0, 0, 0, more_keys)) for states in (key, value)),
        causal=pattern.causal,
        q_segment_ids=query_segments,
        kv_segment_ids=key_segments,
        sm_scale=pattern.scale,
        ab=bias,
        partition_spec=None if mesh is None else (BATCH_AXES, _HEAD_AXIS, None, None),
        mesh=mesh,
    )
    return output[:, :, :queries]


def padded_length(length: int) -> int:
    """The next length that all of torch_xla's block sizes divide: 128, 256, 512 or a multiple of 1,024.

    torch_xla pads only the keys, only in the forward pass, and without hiding the padding.
    """
    block = next((size for size in (_LANES, 256, 512) if length <= size), 1024)
    return math.ceil(length / block) * block


def _splits_evenly(query: Tensor, mesh: Any) -> bool:
    """XLA can't partition a custom kernel by itself: each device must get whole rows and heads."""
    if mesh is None:
        return not xr.is_spmd()
    sizes = mesh.shape()
    if any(axis not in sizes for axis in (*BATCH_AXES, _HEAD_AXIS)):
        return False
    rows = math.prod(sizes[axis] for axis in BATCH_AXES)
    return query.shape[0] % rows == 0 and query.shape[1] % sizes[_HEAD_AXIS] == 0


@functools.cache
def _has_pallas() -> bool:
    if xr.device_type() != "TPU":
        return False
    if importlib.util.find_spec("jax") is None:
        warnings.warn(
            "Pallas flash attention needs jax, so a slower kernel with the same results runs. "
            "Install it with: pip install jax==0.5.3 jaxlib==0.5.3",
            stacklevel=2,
        )
        return False
    return True
