"""The fused loss's element-wise steps as Triton kernels: two reads and one write of each logit in all."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
WARPS = 8


class TritonKernels:
    """A scan leaves the tile as it is, and `finish` exponentiates again: memory is a GPU's limit."""

    def __init__(self, softcap: float | None) -> None:
        self.options = {
            "softcap": float(softcap or 1),
            "capped": softcap is not None,
            "block": BLOCK,
            "num_warps": WARPS,
        }

    def scan(self, tile: Tensor, top: Tensor, mass: Tensor, will_finish: bool) -> None:
        rows, columns = tile.shape
        with torch.cuda.device_of(tile):
            scan_rows[(rows,)](tile, top, mass, columns, **self.options)

    def finish(self, tile: Tensor, top: Tensor, factor: Tensor) -> None:
        rows, columns = tile.shape
        with torch.cuda.device_of(tile):
            finish_rows[(rows, triton.cdiv(columns, BLOCK))](tile, top, factor, columns, **self.options)


@triton.jit
def _cap(values: tl.tensor, softcap: tl.tensor, capped: tl.constexpr) -> tl.tensor:
    # tanh from exp, which runs in the interpreter too. The floor keeps -inf less -inf from being NaN.
    if capped:
        values = softcap * (1 - 2 / (tl.exp(2 * values) + 1))
    return tl.where(values < -3e38, -3e38, values)


@triton.jit
def scan_rows(
    tile: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    columns: tl.tensor,
    softcap: tl.tensor,
    capped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((), float("-inf"), tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    for start in range(0, columns, block):
        offsets = start + tl.arange(0, block)
        inside = offsets < columns
        values = tl.load(tile + row * columns + offsets, mask=inside, other=0.0).to(tl.float32)
        new_top = tl.maximum(top, tl.max(tl.where(inside, values, float("-inf")), 0))
        shift = _cap(new_top, softcap, capped)
        terms = tl.where(inside, tl.exp(_cap(values, softcap, capped) - shift), 0.0)
        mass = mass * tl.exp(_cap(top, softcap, capped) - shift) + tl.sum(terms, 0)
        top = new_top
    tl.store(tops + row, top)
    tl.store(masses + row, mass)


@triton.jit
def finish_rows(
    tile: tl.tensor,
    tops: tl.tensor,
    factors: tl.tensor,
    columns: tl.tensor,
    softcap: tl.tensor,
    capped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * block + tl.arange(0, block)
    inside = offsets < columns
    logits = _cap(
        tl.load(tile + row * columns + offsets, mask=inside, other=0.0).to(tl.float32), softcap, capped
    )
    gradient = tl.exp(logits - _cap(tl.load(tops + row), softcap, capped)) * tl.load(factors + row)
    if capped:
        squashed = logits / softcap
        gradient *= 1 - squashed * squashed
    tl.store(tile + row * columns + offsets, gradient.to(tile.dtype.element_ty), mask=inside)
