"""FlexAttention on CUDA, for soft-caps, windows and documents: it skips the blocks that are hidden."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from foundry_ext.ops.attention.pattern import Pattern, key_spans, repeat_heads

BLOCK = 128


def suits_flex(query: Tensor, value: Tensor, pattern: Pattern) -> bool:
    """It has no dropout, and trains a bias through contended atomic adds, so SDPA takes those.

    Every new length costs a compilation, so it is kept to the whole-block lengths of pretraining.
    """
    needed = pattern.softcap is not None or pattern.window is not None or pattern.documents is not None
    able = pattern.causal and pattern.bias is None and not pattern.dropout
    length, width = query.shape[2:]
    shapes_fit = length % BLOCK == 0 and width == value.shape[3] and width in (16, 32, 64, 128, 256)
    return needed and able and shapes_fit and query.dtype in (torch.bfloat16, torch.float16)


def block_sparse_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    # Uncompiled, flex_attention builds all the scores.
    kernel: Callable[..., Any] = flex_attention if torch.compiler.is_compiling() else _compiled_kernel()
    return kernel(**flex_arguments(query, key, value, pattern))


def flex_arguments(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> dict[str, Any]:
    batch, heads, length, _ = query.shape
    sharing = heads // key.shape[1]
    if sharing & (sharing - 1):  # its grouped kernels need a power of two
        key, value = repeat_heads(key, heads), repeat_heads(value, heads)
    softcap = pattern.softcap

    def capped(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    return {
        "query": query,
        "key": key,
        "value": value,
        "score_mod": capped,
        "block_mask": _block_mask(pattern, batch, length, query.device),
        "scale": pattern.scale,
        "enable_gqa": key.shape[1] != heads,
    }


def _block_mask(pattern: Pattern, batch: int, length: int, device: torch.device) -> BlockMask:
    """Built from each block's first and last query; `create_block_mask` would evaluate every pair."""
    first, stop = (
        bound.expand(batch, -1).contiguous() for bound in key_spans(pattern, length, length, device)
    )
    real = torch.ones_like(first, dtype=torch.bool)
    if pattern.key_mask is not None:
        real = real & pattern.key_mask

    def visible(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (first[row, i] <= j) & (j < stop[row, i]) & real[row, j]

    top, bottom = slice(0, None, BLOCK), slice(BLOCK - 1, None, BLOCK)
    left = torch.arange(0, length, BLOCK, device=device)
    by_block = real.view(batch, 1, -1, BLOCK)
    some = (first[:, top, None] < left + BLOCK) & (left < stop[:, bottom, None]) & by_block.any(-1)
    whole = (first[:, bottom, None] <= left) & (left + BLOCK <= stop[:, top, None]) & by_block.all(-1)
    return BlockMask.from_kv_blocks(*_listed(some & ~whole), *_listed(whole), BLOCK, visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many key blocks are marked, and their numbers first."""
    marks = blocks[:, None].int()
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled_kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)
