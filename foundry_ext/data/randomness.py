"""Random numbers as pure functions of an index, so that any rank or worker can start anywhere."""

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 6


def draw(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Output number `counters` of the SplitMix64 generator seeded with `keys`; the two broadcast."""
    state = keys + (np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def make_key(*numbers: int) -> np.ndarray:
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = draw(key ^ np.uint64(number), 0)
    return key


def permute(indices: np.ndarray, size: int | np.ndarray, key: np.ndarray) -> np.ndarray:
    """Where a shuffle of range(size) puts `indices`, without building it. Each may have its own size and key.

    A Feistel network permutes the next power of four, and values that land beyond `size` go through it again.
    """
    sizes = np.broadcast_to(size, indices.shape).astype(np.uint64)
    all_bits = np.maximum((np.frexp(sizes - 1.0)[1] + 1) // 2, 1).astype(np.uint64)
    round_keys = draw(np.broadcast_to(key, indices.shape), np.arange(_FEISTEL_ROUNDS)[:, None])
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        half_bits = all_bits[pending]
        half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
        left, right = values[pending] >> half_bits, values[pending] & half_mask
        for round_key in round_keys[:, pending]:
            left, right = right, left ^ (draw(round_key, right) & half_mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= sizes[pending]]
    return values.astype(np.int64)


def random_partition(keys: np.ndarray, total: int, parts: int) -> np.ndarray:
    """For each key, the ends of `parts` non-empty runs that cover `total` items; all equally likely."""
    ends = np.full((len(keys), parts), total)
    if parts > 1:
        scores = draw(keys[:, None], np.arange(total - 1))
        lowest = np.argpartition(scores, parts - 2, axis=1)[:, : parts - 1]
        ends[:, :-1] = np.sort(lowest, axis=1) + 1
    return ends
