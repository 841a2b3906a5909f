"""The TPU's attention kernels, written in JAX. Each works on one chip's rows and heads.

A kernel is a module with `forward`, `backward` and `flops`. Importing this package needs no JAX.
"""

from typing import NamedTuple

LANES = 128  # the width of a TPU's registers, and of its matrix unit
_SCORES_PER_BLOCK = 2**18
_FAST_MEMORY = 16 * 2**20  # the VMEM that the compiler gives a kernel, up to v5


class Options(NamedTuple):
    """The part of a `Pattern` that is compiled in."""

    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    interpret: bool  # as ordinary operations, which a CPU can run


def round_up(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def short_block(queries: int, keys: int) -> int:
    """How many queries `short` takes at once."""
    for size in (512, 256):
        if round_up(queries) % size == 0 and size * round_up(keys) <= _SCORES_PER_BLOCK:
            return size
    return LANES


def short_fits(queries: int, keys: int, width: int, itemsize: int, has_bias: bool) -> bool:
    """By an estimate for the backward kernel, which needs more. Inputs and results have two buffers each."""
    block, lanes = short_block(queries, keys), max(width, LANES)
    by_query = 3 * 2 * block * lanes * itemsize  # the queries, their gradient and the output's
    by_key = 2 * round_up(keys) * lanes * (2 * itemsize + 3 * 4)  # with gradients, and their running sums
    score_blocks = 3 + (2 * (lanes // width) if has_bias else 0)
    return by_query + by_key + score_blocks * block * round_up(keys) * 4 <= _FAST_MEMORY
