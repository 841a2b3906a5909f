"""Attention whose keys all fit in the chip's fast memory, with T5's bias read by offset.

It takes states as the projections leave them, [batch, length, heads × width], 128 columns at a time. Narrow
heads that share those columns are told apart by a mask, so nothing is transposed or padded to 128 in memory.
The grid runs over the batch last: a block of the bias is built once, and its gradient summed, on the chip.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from foundry_ext.attention.pallas import LANES, Options, round_up, short_block

_ROWS = 8  # of a register
_HIDDEN = -1e30


def forward(
    options: Options, query: Array, key: Array, value: Array, bias: Array | None, key_mask: Array | None
) -> tuple[Array]:
    grid = _Grid(options, query, key, bias is not None)
    output = grid.call(_forward_kernel, [grid.by_query], query, key, value, bias, key_mask)[0]
    return (grid.unpack(output, query),)


def backward(
    options: Options,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    key_mask: Array | None,
    output: Array,
    grad_output: Array,
) -> tuple[Array, ...]:
    """The gradients of the queries, keys and values, and of the bias if there is one."""
    grid = _Grid(options, query, key, bias is not None)
    results = [grid.by_query, grid.by_key_and_block, grid.by_key_and_block]
    results += [] if bias is None else [grid.by_offset]
    grad_query, grad_key, grad_value, *grad_bias = grid.call(
        _backward_kernel, results, query, key, value, bias, key_mask, grad_output
    )
    if bias is not None:
        grad_bias = jax.vjp(grid.first_rows, bias)[1](*grad_bias)
    by_key = (grid.unpack(parts.sum(0).astype(key.dtype), key) for parts in (grad_key, grad_value))
    return grid.unpack(grad_query, query), *by_key, *grad_bias


def flops(options: Options, query: tuple[int, ...], keys: int, is_backward: bool) -> int:
    """As the matrix unit spends them, padding and recomputed scores included."""
    batch, heads, queries, width = query
    return (
        (5 if is_backward else 2) * 2 * batch * heads * round_up(queries) * round_up(keys) * round_up(width)
    )


class _Grid:
    """Steps over groups of heads, blocks of queries and rows of the batch."""

    def __init__(self, options: Options, query: Array, key: Array, has_bias: bool) -> None:
        batch, heads, self.queries, self.width = query.shape
        self.options, self.keys, self.has_bias = options, key.shape[2], has_bias
        queries, keys, lanes = round_up(self.queries), round_up(self.keys), max(self.width, LANES)
        block, group = short_block(queries, keys), lanes // self.width
        self.shape = (heads // group, blocks := queries // block, batch)
        self.scores = (group, block, keys)
        columns, span = heads * self.width, keys + block
        self.by_key = pl.BlockSpec((None, keys, lanes), lambda g, q, b: (b, 0, g))
        # These three are also results, so each comes with the whole array's shape.
        self.by_query = (
            pl.BlockSpec((None, block, lanes), lambda g, q, b: (b, q, g)),
            jax.ShapeDtypeStruct((batch, queries, columns), query.dtype),
        )
        self.by_key_and_block = (
            pl.BlockSpec((None, None, keys, lanes), lambda g, q, b: (q, b, 0, g)),
            jax.ShapeDtypeStruct((blocks, batch, keys, columns), key.dtype if blocks == 1 else jnp.float32),
        )
        self.by_offset = (
            pl.BlockSpec((None, group, _ROWS, span), lambda g, q, b: (q, g, 0, 0)),
            jax.ShapeDtypeStruct((blocks, heads, _ROWS, span), jnp.float32),
        )

    def call(self, kernel: Any, results: list[Any], *inputs: Any) -> Any:
        query, key, value, bias, key_mask, *grad_output = inputs
        keys = self.scores[2]
        visible = jnp.ones((self.shape[2], self.keys), bool) if key_mask is None else key_mask != 0
        visible = jnp.pad(visible, ((0, 0), (0, keys - self.keys)))[:, None]
        operands = [
            (self.by_query[0], _pack(query)),
            (self.by_key, _pack(key)),
            (self.by_key, _pack(value)),
            (
                pl.BlockSpec((None, 1, keys), lambda g, q, b: (b, 0, 0)),
                jnp.where(visible, 0, _HIDDEN).astype(jnp.float32),
            ),
            (None, None) if bias is None else (self.by_offset[0], self.first_rows(bias)),
            *((self.by_query[0], _pack(each)) for each in grad_output),
        ]
        return pl.pallas_call(
            partial(kernel, self),
            grid=self.shape,
            in_specs=[spec for spec, _ in operands],
            out_specs=[spec for spec, _ in results],
            out_shape=[shape for _, shape in results],
            scratch_shapes=[pltpu.VMEM(self.scores, jnp.float32)] * self.has_bias * (1 + len(grad_output)),
            compiler_params=pltpu.TPUCompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
            interpret=self.options.interpret,
            name=f"short_attention{kernel.__name__.removesuffix('_kernel')}",
        )(*(array for _, array in operands))

    def first_rows(self, bias: Array) -> Array:
        """For each block, the bias of eight queries over so many offsets that shifts give the others'."""
        blocks, _, _, span = self.by_offset[1].shape
        _, block, keys = self.scores
        padding = (blocks * block - self.queries, keys - self.keys + _ROWS)
        bias = jnp.pad(bias.astype(jnp.float32), ((0, 0), padding))
        starts = [[(blocks - 1 - q) * block + _ROWS - 1 - r for r in range(_ROWS)] for q in range(blocks)]
        return jnp.stack([jnp.stack([bias[:, at : at + span] for at in rows], 1) for rows in starts])

    def unpack(self, packed: Array, like: Array) -> Array:
        batch, heads, length, width = like.shape
        return packed[:, :length].reshape(batch, length, heads, width).swapaxes(1, 2)

    def heads(self) -> list[tuple[int, Any]]:
        """Each head of a group, with a function that zeroes the other heads' columns."""
        if self.scores[0] == 1:
            return [(0, lambda states: states)]

        def only(head: int, states: Array) -> Array:
            column = lax.broadcasted_iota(jnp.int32, states.shape, 1)
            is_own = (column >= head * self.width) & (column < (head + 1) * self.width)
            return jnp.where(is_own, states.astype(jnp.float32), 0).astype(states.dtype)

        return [(head, partial(only, head)) for head in range(self.scores[0])]

    def exponentials(
        self, query: Array, key: Array, hidden: Array, bias: Array | None
    ) -> tuple[Array, Array]:
        """The softmax's numerators, and one over their sums."""
        scores = _matmul(query, key, 1)
        if self.options.scale != 1:
            scores *= self.options.scale
        scores = scores + hidden if bias is None else scores + hidden + bias
        if self.options.causal:
            row, column = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
            scores = jnp.where(row + pl.program_id(1) * len(scores) >= column, scores, _HIDDEN)
        numerators = jnp.exp(scores - scores.max(1, keepdims=True))
        return numerators, 1 / numerators.sum(1, keepdims=True)


def _pack(states: Array) -> Array:
    batch, _, length, _ = states.shape
    packed = states.swapaxes(1, 2).reshape(batch, length, -1)
    return jnp.pad(packed, ((0, 0), (0, round_up(length) - length), (0, 0)))


def _matmul(left: Array, right: Array, right_dim: int) -> Array:
    return lax.dot_general(left, right, (((1,), (right_dim,)), ((), ())), preferred_element_type=jnp.float32)


def _for_each_register_row(block: int, body: Any) -> None:
    """Call `body` with eight rows of a block, and where their bias starts in the block's first rows."""

    def step(index: Array, _: None) -> None:
        first = pl.multiple_of(index * _ROWS, _ROWS)
        body(pl.ds(first, _ROWS), block - _ROWS - first)

    lax.fori_loop(0, block // _ROWS, step, None)


def _expand_bias(first_rows: Any, bias: Any) -> None:
    group, block, keys = bias.shape

    def fill(rows: Any, start: Array) -> None:
        for head in range(group):
            bias[head, rows, :] = pltpu.roll(first_rows[head], (keys + block - start) % (keys + block), 1)[
                :, :keys
            ]

    pl.when(pl.program_id(2) == 0)(lambda: _for_each_register_row(block, fill))


def _forward_kernel(
    grid: _Grid, query: Any, key: Any, value: Any, hidden: Any, first_rows: Any, output: Any, bias: Any = None
) -> None:
    if bias is not None:
        _expand_bias(first_rows, bias)
    total = jnp.zeros(output.shape, jnp.float32)
    for head, only in grid.heads():
        numerators, inverse = grid.exponentials(
            only(query[...]), key[...], hidden[...], None if bias is None else bias[head]
        )
        total += only(_matmul(numerators.astype(value.dtype), value[...], 0) * inverse)
    output[...] = total.astype(output.dtype)


def _backward_kernel(
    grid: _Grid,
    query: Any,
    key: Any,
    value: Any,
    hidden: Any,
    first_rows: Any,
    grad_output: Any,
    *results: Any,
) -> None:
    results += (None,) * (6 - len(results))
    grad_query, grad_key, grad_value, grad_first_rows, bias, grad_bias = results
    dtype, scale = query.dtype, grid.options.scale
    if bias is not None:
        _expand_bias(first_rows, bias)

        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            for sums in (grad_bias, grad_first_rows):
                sums[...] = jnp.zeros(sums.shape, jnp.float32)

    def transposed(states: Array) -> Array:
        return states.astype(jnp.float32).T.astype(dtype)

    # The keys' and values' gradients are made transposed, which spares transposing the scores.
    for_query = jnp.zeros(query.shape, jnp.float32)
    for_key = for_value = jnp.zeros(key.shape[::-1], jnp.float32)
    for head, only in grid.heads():
        own_query, own_grad = only(query[...]), only(grad_output[...])
        numerators, inverse = grid.exponentials(
            own_query, key[...], hidden[...], None if bias is None else bias[head]
        )
        weights = numerators * inverse
        grad_weights = _matmul(own_grad, value[...], 1)
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(1, keepdims=True))
        if bias is not None:
            grad_bias[head] += grad_scores
        for_query += only(_matmul(grad_scores.astype(dtype), key[...], 0))
        for_key += _matmul(transposed(own_query), grad_scores.astype(dtype), 0)
        for_value += _matmul(transposed(own_grad), weights.astype(dtype), 0)
    grad_query[...] = (for_query * scale).astype(dtype)
    grad_key[...] = (for_key.T * scale).astype(grad_key.dtype)
    grad_value[...] = for_value.T.astype(grad_value.dtype)

    if bias is not None:
        group, block, _ = bias.shape

        def gather(rows: Any, start: Array) -> None:
            for head in range(group):
                wide = jnp.concatenate([grad_bias[head, rows, :], jnp.zeros((_ROWS, block), jnp.float32)], 1)
                grad_first_rows[head] += pltpu.roll(wide, start, 1)

        pl.when(pl.program_id(2) == grid.shape[2] - 1)(lambda: _for_each_register_row(block, gather))
