"""The fused loss's element-wise steps as Triton kernels: two reads and one write of each logit in all."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
WARPS = 8


class TritonKernels:
    """`scan` writes nothing to the tile and `finish` exponentiates again, which saves memory bandwidth."""

    def __init__(self, softcap: float | None) -> None:
        self.options = {
            "softcap": float(softcap or 1),
            "capped": softcap is not None,
            "block": BLOCK,
            "num_warps": WARPS,
        }

    def scan(self, tile: Tensor, row_max: Tensor, sum_exp: Tensor, needs_grad: bool) -> None:
        rows, columns = tile.shape
        with torch.cuda.device_of(tile):
            scan_rows[(rows,)](tile, row_max, sum_exp, columns, **self.options)

    def finish(self, tile: Tensor, row_max: Tensor, factor: Tensor) -> None:
        rows, columns = tile.shape
        with torch.cuda.device_of(tile):
            finish_rows[(rows, triton.cdiv(columns, BLOCK))](tile, row_max, factor, columns, **self.options)


@triton.jit
def _cap(values: tl.tensor, softcap: tl.tensor, capped: tl.constexpr) -> tl.tensor:
    # Triton's interpreter has no tanh, so it is made from exp. The floor avoids -inf minus -inf, a NaN.
    if capped:
        values = softcap * (1 - 2 / (tl.exp(2 * values) + 1))
    return tl.where(values < -3e38, -3e38, values)


@triton.jit
def scan_rows(
    tile: tl.tensor,
    row_maxes: tl.tensor,
    sum_exps: tl.tensor,
    columns: tl.tensor,
    softcap: tl.tensor,
    capped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_max = tl.full((), float("-inf"), tl.float32)
    sum_exp = tl.full((), 0.0, tl.float32)
    for start in range(0, columns, block):
        offsets = start + tl.arange(0, block)
        inside = offsets < columns
        values = tl.load(tile + row * columns + offsets, mask=inside, other=0.0).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(tl.where(inside, values, float("-inf")), 0))
        shift = _cap(new_max, softcap, capped)
        terms = tl.where(inside, tl.exp(_cap(values, softcap, capped) - shift), 0.0)
        sum_exp = sum_exp * tl.exp(_cap(row_max, softcap, capped) - shift) + tl.sum(terms, 0)
        row_max = new_max
    tl.store(row_maxes + row, row_max)
    tl.store(sum_exps + row, sum_exp)


@triton.jit
def finish_rows(
    tile: tl.tensor,
    row_maxes: tl.tensor,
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
    gradient = tl.exp(logits - _cap(tl.load(row_maxes + row), softcap, capped)) * tl.load(factors + row)
    if capped:
        tanh = logits / softcap
        gradient *= 1 - tanh * tanh
    tl.store(tile + row * columns + offsets, gradient.to(tile.dtype.element_ty), mask=inside)
