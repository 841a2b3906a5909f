"""JAX's splash attention: any length, with soft-caps, windows, documents and grouped keys."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

from foundry_ext.attention.pallas import Options, round_up

_BLOCK = 512
_MOST_FUSED_BLOCKS = 8  # the fused backward pass writes the queries' gradient once for each block of keys


def forward(
    options: Options, query: Array, key: Array, value: Array, key_mask: Array | None, documents: Array | None
) -> tuple[Array, Array]:
    """The output, and each query's log-sum-exp. The queries come scaled."""
    kernel = _kernel(options, query, key, save_residuals=True)
    segments = _segments(query, key, key_mask, documents)
    output, (log_sum,) = jax.vmap(kernel)(*map(_pad, (query, key, value)), segments)
    return _trim(output, value, query.shape[2]), log_sum


def backward(
    options: Options,
    query: Array,
    key: Array,
    value: Array,
    key_mask: Array | None,
    documents: Array | None,
    output: Array,
    log_sum: Array,
    grad_output: Array,
) -> tuple[Array, ...]:
    kernel = _kernel(options, query, key, save_residuals=False)

    # From jax 0.7.1 on, the saved values have a place for attention sinks.
    sinks = (None,) if "sinks" in inspect.signature(splash._splash_attention_fwd).parameters else ()

    def for_row(grad: Array, *row: Any) -> Any:
        # The public way, jax.vjp, would run the forward kernel again.
        saved = (*row[:4], *sinks, *row[4:], kernel.dq_mask_info, kernel.dkv_mask_info)
        return splash._splash_attention_bwd(res=saved, do=grad, **kernel.kwargs)[3:6]

    states, segments = (query, key, value), _segments(query, key, key_mask, documents)
    gradients = jax.vmap(for_row)(_pad(grad_output), *map(_pad, states), segments, _pad(output), log_sum)
    return tuple(_trim(grad, like, like.shape[2]) for grad, like in zip(gradients, states, strict=True))


def flops(options: Options, query: tuple[int, ...], keys: int, is_backward: bool) -> int:
    """As the matrix unit spends them: every block that has a visible pair counts whole."""
    batch, heads, queries, width = query
    (rows, row_blocks), (columns, column_blocks) = _blocks(queries), _blocks(keys)
    visited = row_blocks * column_blocks
    if options.causal:
        reach = row_blocks if options.window is None else -(-(options.window - 1) // columns)
        visited = sum(min(block, reach) + 1 for block in range(row_blocks))
    matmuls = 2 if not is_backward else 5 if column_blocks <= _MOST_FUSED_BLOCKS else 7
    return matmuls * 2 * batch * heads * visited * rows * columns * round_up(width)


def _blocks(length: int) -> tuple[int, int]:
    """Their size and number."""
    count = -(-length // _BLOCK)
    return round_up(-(-length // count)), count


def _kernel(options: Options, query: Array, key: Array, save_residuals: bool) -> Any:
    (rows, row_blocks), (columns, column_blocks) = _blocks(query.shape[2]), _blocks(key.shape[2])
    shape = (rows * row_blocks, columns * column_blocks)
    mask = masks.CausalMask(shape) if options.causal else masks.FullMask(shape)
    if options.window is not None:
        mask = masks.LocalMask(shape, (options.window - 1, 0), 0)
    fused = column_blocks <= _MOST_FUSED_BLOCKS
    sizes = splash.BlockSizes(
        block_q=rows,
        block_kv=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_q_dq=None if fused else rows,
        block_kv_dq=None if fused else columns,
        use_fused_bwd_kernel=fused,
    )
    return splash.make_splash_mha_single_device(
        masks.MultiHeadMask([mask] * query.shape[1]),
        block_sizes=sizes,
        save_residuals=save_residuals,
        attn_logits_soft_cap=options.softcap,
        interpret=options.interpret,
    )


def _more(length: int) -> int:
    size, count = _blocks(length)
    return size * count - length


def _pad(states: Array) -> Array:
    _, _, length, width = states.shape
    return jnp.pad(states, ((0, 0), (0, 0), (0, _more(length)), (0, round_up(width) - width)))


def _trim(states: Array, like: Array, length: int) -> Array:
    return states[:, :, :length, : like.shape[3]]


def _segments(query: Array, key: Array, key_mask: Array | None, documents: Array | None) -> Any:
    """A query sees the keys of its own segment. Padded keys get one that no query has."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    if key_mask is None and documents is None and not _more(keys):
        return None
    of_query, of_key = (
        jnp.zeros((batch, length), jnp.int32) if documents is None else documents
        for length in (queries, keys)
    )
    if key_mask is not None:
        of_key = jnp.where(key_mask != 0, of_key, -1)
    return splash.SegmentIds(
        jnp.pad(of_query, ((0, 0), (0, _more(queries)))),
        jnp.pad(of_key, ((0, 0), (0, _more(keys))), constant_values=-1),
    )
