"""Flash attention in Triton, for any `Pattern` that needs no general kernel.

States are contiguous [batch, length, heads, width]. Scores are in base 2. Query i sees key j if
nearest <= i - j <= farthest. A feature is off where its argument is None. No two programs write to one
place, so there are no atomics and every run rounds alike.
"""

# The formatter would give each of these many arguments a line.
# fmt: off
import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOG2_E = constexpr(1.4426950408889634)
# One binary serves every length, head count and window, so the binary that was checked is the one that runs.
_SIZES = ["batch", "queries", "keys", "heads", "key_heads", "nearest", "farthest"]
_kernel = triton.jit(do_not_specialize=_SIZES)


@triton.jit
def _addresses(states: tensor, row: tensor, head: tensor, start: tensor, length: tensor, heads: tensor,
               size: constexpr, width: constexpr, padded: constexpr) -> tuple[tensor, tensor]:
    tokens, channels = tl.arange(0, size)[:, None], tl.arange(0, padded)[None, :]
    corner = states + ((tl.cast(row, tl.int64) * length + start) * heads + head) * width
    inside = start + tokens < length
    if padded != width:
        inside = inside & (channels < width)
    return corner + (tokens * heads * width + channels), inside


@triton.jit
def _load(states: tensor, row: tensor, head: tensor, start: tensor, length: tensor, heads: tensor,
          size: constexpr, width: constexpr, padded: constexpr) -> tensor:
    addresses, inside = _addresses(states, row, head, start, length, heads, size, width, padded)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def _store(values: tensor, states: tensor, row: tensor, head: tensor, start: tensor, length: tensor,
           heads: tensor, size: constexpr, width: constexpr, padded: constexpr) -> None:
    addresses, inside = _addresses(states, row, head, start, length, heads, size, width, padded)
    tl.store(addresses, values.to(states.dtype.element_ty), mask=inside)


@triton.jit
def _reach(start: tensor, low: tensor, high: tensor, others: tensor, documents: tensor, row: tensor,
           size: constexpr, step: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """For a tile whose position p meets p + low to p + high: the range of the other side's tiles that it
    meets at all, and the range that needs no mask. This does the work of a block mask."""
    last = start + size - 1
    first = tl.maximum(start + low, 0) // step
    stop = tl.cdiv(tl.maximum(tl.minimum(last + high + 1, others), 0), step)
    whole = tl.cdiv(tl.maximum(last + low, 0), step)
    whole_stop = tl.maximum(tl.minimum(start + high + 1, others), 0) // step
    if documents is not None:
        numbers = documents + row * others
        least, most = tl.load(numbers + start), tl.load(numbers + tl.minimum(last, others - 1))
        # Numbers never decrease, so counting tiles by their two ends finds the bounds.
        before, begun, mixed, ended = first * 0, first * 0, first * 0, first * 0
        for base in range(0, others, 128 * step):
            edges = base + tl.arange(0, 128) * step
            exists = edges < others
            left = tl.load(numbers + tl.minimum(edges, others - 1))
            right = tl.load(numbers + tl.minimum(edges + step - 1, others - 1))
            before += tl.sum((exists & (right < least)).to(tl.int32), 0)
            begun += tl.sum((exists & (left <= most)).to(tl.int32), 0)
            mixed += tl.sum((exists & (left < most)).to(tl.int32), 0)
            ended += tl.sum((exists & (right <= least)).to(tl.int32), 0)
        first, stop = tl.maximum(first, before), tl.minimum(stop, begun)
        whole, whole_stop = tl.maximum(whole, mixed), tl.minimum(whole_stop, ended)
    return first, stop, whole, whole_stop


@triton.jit
def _scores(dots: tensor, i: tensor, j: tensor, row: tensor, head: tensor, needs_mask: tensor, bias: tensor,
            key_mask: tensor, documents: tensor, queries: tensor, keys: tensor, nearest: tensor,
            farthest: tensor, scale: tensor, softcap: tensor) -> tuple[tensor, tensor]:
    """A tile's scores, and the soft-cap's slope. Of `i` and `j`, one is a column and the other a row."""
    if softcap is not None:
        tanh = 1 - 2 / (tl.exp2(dots * (2 * LOG2_E * scale / softcap)) + 1)
        scores, slope = tanh * (softcap * LOG2_E), 1 - tanh * tanh
    else:
        scores, slope = dots * (scale * LOG2_E), 1.0
    if bias is not None:
        scores += _bias_tile(bias, head, j - i, queries, keys)
    if key_mask is not None:
        real = tl.load(key_mask + row * keys + j, mask=j < keys, other=0)
        scores = tl.where(real != 0, scores, float("-inf"))
    if needs_mask:
        visible = (i - j >= nearest) & (i - j <= farthest) & (j < keys)
        if documents is not None:
            numbers = documents + row * keys
            of_query = tl.load(numbers + tl.minimum(i, keys - 1))
            visible = visible & (of_query == tl.load(numbers + tl.minimum(j, keys - 1)))
        scores = tl.where(visible, scores, float("-inf"))
    return scores, slope


@triton.jit
def _bias_tile(bias: tensor, head: tensor, offsets: tensor, queries: tensor, keys: tensor) -> tensor:
    count = queries + keys - 1
    columns = tl.minimum(tl.maximum(offsets + queries - 1, 0), count - 1)
    return tl.load(bias + head * count + columns) * LOG2_E


@triton.jit
def _hash(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return x ^ (x >> 16)


@triton.jit
def _dropped(values: tensor, i: tensor, j: tensor, stream: tensor, seed: tensor, dropout: tensor) -> tensor:
    """Dropout whose mask is a function of position, so that every pass finds the same one."""
    if seed is not None:
        of_head = _hash(tl.load(seed).to(tl.uint32) ^ _hash(tl.cast(stream, tl.uint32)))
        bits = _hash(_hash(of_head + i.to(tl.uint32)) ^ _hash(j.to(tl.uint32) + 0x3C6EF372))
        kept = (bits >> 8).to(tl.float32) >= dropout * 16777216.0
        values = tl.where(kept, values * (1 / (1 - dropout)), 0.0)
    return values


@_kernel
def flash_forward(
    query: tensor, key: tensor, value: tensor, output: tensor, log_sums: tensor,
    bias: tensor, key_mask: tensor, documents: tensor, seed: tensor,
    batch: tensor, queries: tensor, keys: tensor, heads: tensor, key_heads: tensor,
    nearest: tensor, farthest: tensor, scale: tensor, softcap: tensor, dropout: tensor,
    width: constexpr, padded: constexpr, size: constexpr, step: constexpr,
) -> None:
    # Late queries see the most keys, so they start first.
    start, head, row = (tl.num_programs(0) - 1 - tl.program_id(0)) * size, tl.program_id(1), tl.program_id(2)
    key_head, stream, i = head // (heads // key_heads), row * heads + head, start + tl.arange(0, size)
    q = _load(query, row, head, start, queries, heads, size, width, padded)
    top, total = tl.full([size], -1e30, tl.float32), tl.zeros([size], tl.float32)
    result = tl.zeros([size, padded], tl.float32)
    first, stop, whole, whole_stop = _reach(start, -farthest, -nearest, keys, documents, row, size, step)
    for tile in range(first, stop):
        j = tile * step + tl.arange(0, step)
        k = _load(key, row, key_head, tile * step, keys, key_heads, step, width, padded)
        v = _load(value, row, key_head, tile * step, keys, key_heads, step, width, padded)
        scores, _slope = _scores(
            tl.dot(q, tl.trans(k)), i[:, None], j[None, :], row, head, (whole > tile) | (whole_stop <= tile),
            bias, key_mask, documents, queries, keys, nearest, farthest, scale, softcap)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        weights = _dropped(weights, i[:, None], j[None, :], stream, seed, dropout)
        result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None])
    # A query that sees no key gives zeros.
    total = tl.where(total == 0, float("inf"), total)
    _store(result / total[:, None], output, row, head, start, queries, heads, size, width, padded)
    tl.store(log_sums + stream.to(tl.int64) * queries + i, top + tl.log2(total), mask=i < queries)


@_kernel
def flash_query_gradient(
    query: tensor, key: tensor, value: tensor, grad_output: tensor, log_sums: tensor, deltas: tensor,
    output: tensor, grad_query: tensor,
    bias: tensor, key_mask: tensor, documents: tensor, seed: tensor,
    batch: tensor, queries: tensor, keys: tensor, heads: tensor, key_heads: tensor,
    nearest: tensor, farthest: tensor, scale: tensor, softcap: tensor, dropout: tensor,
    width: constexpr, padded: constexpr, size: constexpr, step: constexpr,
) -> None:
    """Also writes `deltas`, each output's product with its gradient, which the other two read."""
    start, head, row = (tl.num_programs(0) - 1 - tl.program_id(0)) * size, tl.program_id(1), tl.program_id(2)
    key_head, stream, i = head // (heads // key_heads), row * heads + head, start + tl.arange(0, size)
    q = _load(query, row, head, start, queries, heads, size, width, padded)
    grad = _load(grad_output, row, head, start, queries, heads, size, width, padded)
    result = _load(output, row, head, start, queries, heads, size, width, padded)
    delta, places = tl.sum(result.to(tl.float32) * grad.to(tl.float32), 1), stream.to(tl.int64) * queries + i
    tl.store(deltas + places, delta, mask=i < queries)
    log_sum = tl.load(log_sums + places, mask=i < queries, other=float("inf"))
    grad_q = tl.zeros([size, padded], tl.float32)
    first, stop, whole, whole_stop = _reach(start, -farthest, -nearest, keys, documents, row, size, step)
    for tile in range(first, stop):
        j = tile * step + tl.arange(0, step)
        k = _load(key, row, key_head, tile * step, keys, key_heads, step, width, padded)
        v = _load(value, row, key_head, tile * step, keys, key_heads, step, width, padded)
        scores, slope = _scores(
            tl.dot(q, tl.trans(k)), i[:, None], j[None, :], row, head, (whole > tile) | (whole_stop <= tile),
            bias, key_mask, documents, queries, keys, nearest, farthest, scale, softcap)
        grad_weights = _dropped(tl.dot(grad, tl.trans(v)), i[:, None], j[None, :], stream, seed, dropout)
        grad_scores = tl.exp2(scores - log_sum[:, None]) * (grad_weights - delta[:, None]) * slope
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)
    _store(grad_q * scale, grad_query, row, head, start, queries, heads, size, width, padded)


@_kernel
def flash_key_gradients(
    query: tensor, key: tensor, value: tensor, grad_output: tensor, log_sums: tensor, deltas: tensor,
    grad_key: tensor, grad_value: tensor,
    bias: tensor, key_mask: tensor, documents: tensor, seed: tensor,
    batch: tensor, queries: tensor, keys: tensor, heads: tensor, key_heads: tensor,
    nearest: tensor, farthest: tensor, scale: tensor, softcap: tensor, dropout: tensor,
    width: constexpr, padded: constexpr, size: constexpr, step: constexpr,
) -> None:
    """Its tiles are [keys, queries]. One program sums over all the heads that share a key."""
    start, key_head, row = tl.program_id(0) * size, tl.program_id(1), tl.program_id(2)
    sharing, j = heads // key_heads, start + tl.arange(0, size)
    k = _load(key, row, key_head, start, keys, key_heads, size, width, padded)
    v = _load(value, row, key_head, start, keys, key_heads, size, width, padded)
    grad_k, grad_v = tl.zeros([size, padded], tl.float32), tl.zeros([size, padded], tl.float32)
    first, stop, whole, whole_stop = _reach(start, nearest, farthest, queries, documents, row, size, step)
    tiles = tl.maximum(stop - first, 0)
    for turn in range(0, tiles * sharing):
        tile, head = first + turn % tiles, key_head * sharing + turn // tiles
        stream, i = row * heads + head, tile * step + tl.arange(0, step)
        q = _load(query, row, head, tile * step, queries, heads, step, width, padded)
        grad = _load(grad_output, row, head, tile * step, queries, heads, step, width, padded)
        places = stream.to(tl.int64) * queries + i
        log_sum = tl.load(log_sums + places, mask=i < queries, other=float("inf"))
        delta = tl.load(deltas + places, mask=i < queries, other=0.0)
        scores, slope = _scores(
            tl.dot(k, tl.trans(q)), i[None, :], j[:, None], row, head, (whole > tile) | (whole_stop <= tile),
            bias, key_mask, documents, queries, keys, nearest, farthest, scale, softcap)
        weights = tl.exp2(scores - log_sum[None, :])
        kept = _dropped(weights, i[None, :], j[:, None], stream, seed, dropout)
        grad_v = tl.dot(kept.to(grad.dtype), grad, grad_v)
        grad_scores = (kept * tl.dot(v, tl.trans(grad)) - weights * delta[None, :]) * slope
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)
    _store(grad_k * scale, grad_key, row, key_head, start, keys, key_heads, size, width, padded)
    _store(grad_v, grad_value, row, key_head, start, keys, key_heads, size, width, padded)


@_kernel
def flash_bias_gradient(
    query: tensor, key: tensor, value: tensor, grad_output: tensor, log_sums: tensor, deltas: tensor,
    partial_sums: tensor,
    bias: tensor, key_mask: tensor, documents: tensor, seed: tensor,
    batch: tensor, queries: tensor, keys: tensor, heads: tensor, key_heads: tensor,
    nearest: tensor, farthest: tensor, scale: tensor, softcap: tensor, dropout: tensor,
    width: constexpr, padded: constexpr, size: constexpr, step: constexpr,
) -> None:
    """The square tiles along one diagonal all use the same offsets, so a program adds their gradients up.

    It does so for one group of rows, into `partial_sums` [groups, heads, size, offsets].
    """
    query_tiles, groups = tl.cdiv(queries, size), tl.num_programs(2)
    diagonal, head, group = tl.program_id(0) - query_tiles + 1, tl.program_id(1), tl.program_id(2)
    key_head, within = head // (heads // key_heads), tl.arange(0, size)
    offsets = diagonal * size + within[None, :] - within[:, None]
    tile_bias = _bias_tile(bias, head, offsets, queries, keys)
    first = tl.maximum(-diagonal, 0)
    tiles = tl.minimum(query_tiles, tl.cdiv(keys, size) - diagonal) - first
    is_seen = ((1 - diagonal) * size > nearest) & ((-1 - diagonal) * size < farthest)
    total = tl.zeros([size, size], tl.float32)
    for turn in range(0, tl.where(is_seen, tiles * tl.cdiv(batch - group, groups), 0)):
        start, row = (first + turn % tiles) * size, group + turn // tiles * groups
        stream, i, j = row * heads + head, start + within, start + diagonal * size + within
        q = _load(query, row, head, start, queries, heads, size, width, padded)
        grad = _load(grad_output, row, head, start, queries, heads, size, width, padded)
        k = _load(key, row, key_head, start + diagonal * size, keys, key_heads, size, width, padded)
        v = _load(value, row, key_head, start + diagonal * size, keys, key_heads, size, width, padded)
        places = stream.to(tl.int64) * queries + i
        log_sum = tl.load(log_sums + places, mask=i < queries, other=float("inf"))
        delta = tl.load(deltas + places, mask=i < queries, other=0.0)
        scores, _slope = _scores(
            tl.dot(q, tl.trans(k)), i[:, None], j[None, :], row, head, True,
            None, key_mask, documents, queries, keys, nearest, farthest, scale, softcap)
        grad_weights = _dropped(tl.dot(grad, tl.trans(v)), i[:, None], j[None, :], stream, seed, dropout)
        total += tl.exp2(scores + tile_bias - log_sum[:, None]) * (grad_weights - delta[:, None])
    count, columns = queries + keys - 1, offsets + queries - 1
    lines = (group * heads + head).to(tl.int64) * size + within[:, None]
    tl.store(partial_sums + lines * count + columns, total, mask=(columns >= 0) & (columns < count))
