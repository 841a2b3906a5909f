"""The two element-wise steps that the fused loss applies to a tile of logits."""

import ctypes
import functools
import warnings
from typing import Protocol

import torch
from torch import Tensor

from foundry_ext.ops import FailedTrial
from foundry_ext.ops.cpu_build import cpu_library
from foundry_ext.ops.loss.terms import LossOptions


class TileKernels(Protocol):
    """A tile is [rows, columns] and contiguous. Under a soft-cap it holds logits / soft-cap."""

    def scan(self, tile: Tensor, row_max: Tensor, sum_exp: Tensor, needs_grad: bool) -> None:
        """Write each row's maximum, and its sum of exp(capped logit - capped maximum).

        The tile is left holding whatever `finish` needs.
        """

    def finish(self, tile: Tensor, row_max: Tensor, factor: Tensor) -> None:
        """Turn a scanned tile into exp(capped logit - capped maximum) × the cap's slope × `factor`."""


class TorchKernels:
    """Plain in-place operations, for any device and dtype."""

    def __init__(self, like: Tensor, options: LossOptions, tile_size: int) -> None:
        self.softcap = options.softcap
        self.widens = like.dtype != options.accum_dtype
        self.widened = like.new_empty(tile_size if self.widens else 0, dtype=options.accum_dtype)
        self.scratch = like.new_empty(tile_size if self.softcap else 0, dtype=options.accum_dtype)

    def scan(self, tile: Tensor, row_max: Tensor, sum_exp: Tensor, needs_grad: bool) -> None:
        values = self.widened[: tile.numel()].view_as(tile).copy_(tile) if self.widens else tile
        torch.amax(values, 1, out=row_max)
        if self.softcap is None:
            # A bias of -inf can cover a whole tile, and -inf minus -inf would be NaN.
            values.sub_(row_max.clamp(min=torch.finfo(row_max.dtype).min)[:, None]).exp_()
            torch.sum(values, 1, out=sum_exp)
        else:
            exponentials = self.scratch[: tile.numel()].view_as(tile)
            shift = row_max.tanh().mul_(-self.softcap)[:, None]
            torch.add(shift, values.tanh_(), alpha=self.softcap, out=exponentials).exp_()
            torch.sum(exponentials, 1, out=sum_exp)
            if needs_grad:
                torch.ops.aten.tanh_backward.grad_input(exponentials, values, grad_input=values)
        if self.widens and needs_grad:
            tile.copy_(values)

    def finish(self, tile: Tensor, row_max: Tensor, factor: Tensor) -> None:
        tile.mul_(factor[:, None])


class CpuKernels:
    """`head_loss_cpu.cpp`, for fp32."""

    def __init__(self, library: ctypes.CDLL, softcap: float | None) -> None:
        self.library, self.softcap = library, ctypes.c_float(softcap or 0)

    def scan(self, tile: Tensor, row_max: Tensor, sum_exp: Tensor, needs_grad: bool) -> None:
        self.library.scan(*self._arguments(tile, row_max, sum_exp), self.softcap)

    def finish(self, tile: Tensor, row_max: Tensor, factor: Tensor) -> None:
        self.library.finish(*self._arguments(tile, factor))

    @staticmethod
    def _arguments(*tensors: Tensor) -> list[object]:
        assert all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)
        sizes = (*tensors[0].shape, torch.get_num_threads())
        return [*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), *map(ctypes.c_int64, sizes)]


def kernels_for(weight: Tensor, options: LossOptions, tile_size: int) -> TileKernels:
    fused: TileKernels | None = None
    if weight.is_cuda and weight.dtype != torch.float64:
        fused = checked_triton_kernels(weight.device, weight.dtype, options.softcap)
    elif weight.is_cpu and weight.dtype == torch.float32 and (library := cpu_library("head_loss")):
        fused = CpuKernels(library, options.softcap)
    return fused or TorchKernels(weight, options, tile_size)


@functools.cache
def checked_triton_kernels(
    device: torch.device, dtype: torch.dtype, softcap: float | None
) -> TileKernels | None:
    """Triton's kernels, if on this device they build and agree with the plain ones."""
    sample = torch.linspace(-200, 200, 3 * 5008, device=device).sin().view(3, -1).to(dtype)
    results = []
    try:
        from foundry_ext.ops.loss.triton_kernels import TritonKernels

        fused = TritonKernels(softcap)
        for kernels in (fused, TorchKernels(sample, LossOptions(0.0, softcap, dtype), sample.numel())):
            tile, (row_max, sum_exp) = sample.clone(), torch.empty(2, 3, dtype=torch.float32, device=device)
            kernels.scan(tile, row_max, sum_exp, True)
            kernels.finish(tile, row_max, torch.full_like(row_max, 0.5))
            results.append((row_max, sum_exp, tile.float()))
        torch.testing.assert_close(*results, rtol=max(4 * torch.finfo(dtype).eps, 1e-4), atol=1e-5)
    except Exception as error:  # No Triton, no C compiler, an old GPU: each has its own type of error.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"The fused loss runs without Triton, which is slower ({reason}).", FailedTrial, stacklevel=2
        )
        return None
    return fused
