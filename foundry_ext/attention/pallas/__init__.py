"""The TPU's attention kernels, written in JAX. Each works on one chip's rows and heads.

A kernel is a module with `forward`, `backward` and `flops`. Importing this package needs no JAX.
"""

from typing import NamedTuple

LANES = 128  # the width of a TPU's registers, and of its matrix unit


class Options(NamedTuple):
    """The part of a `Pattern` that is compiled in."""

    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    interpret: bool  # as ordinary operations, which a CPU can run


def round_up(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple
