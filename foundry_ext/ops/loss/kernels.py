"""The two element-wise steps that the fused loss applies to a tile of logits."""

import ctypes
import functools
import warnings
from typing import Protocol

import torch
from torch import Tensor

from foundry_ext.ops.cpu_build import cpu_library
from foundry_ext.ops.loss.terms import Objective


class TileKernels(Protocol):
    """A tile is [rows, columns] and contiguous. Under a soft-cap it holds logits / soft-cap."""

    def scan(self, tile: Tensor, top: Tensor, mass: Tensor, will_finish: bool) -> None:
        """Write each row's maximum to `top`, and its sum of exp(capped logit - capped top) to `mass`.

        The tile is left holding whatever `finish` needs.
        """

    def finish(self, tile: Tensor, top: Tensor, factor: Tensor) -> None:
        """Leave in a scanned tile: exp(capped logit - capped top) × the cap's slope × the row's factor."""


class TorchKernels:
    """Plain operations, in place. On a CPU the tile stays in the cache from one to the next."""

    def __init__(self, like: Tensor, objective: Objective, tile_size: int) -> None:
        self.softcap = objective.softcap
        self.widens = like.dtype != objective.exact_dtype
        self.widened = like.new_empty(tile_size if self.widens else 0, dtype=objective.exact_dtype)
        self.scratch = like.new_empty(tile_size if self.softcap else 0, dtype=objective.exact_dtype)

    def scan(self, tile: Tensor, top: Tensor, mass: Tensor, will_finish: bool) -> None:
        values = self.widened[: tile.numel()].view_as(tile).copy_(tile) if self.widens else tile
        torch.amax(values, 1, out=top)
        if self.softcap is None:
            # A bias of -inf can cover a whole tile, and -inf less -inf would be NaN.
            values.sub_(top.clamp(min=torch.finfo(top.dtype).min)[:, None]).exp_()
            torch.sum(values, 1, out=mass)
        else:
            exponentials = self.scratch[: tile.numel()].view_as(tile)
            shift = top.tanh().mul_(-self.softcap)[:, None]
            torch.add(shift, values.tanh_(), alpha=self.softcap, out=exponentials).exp_()
            torch.sum(exponentials, 1, out=mass)
            if will_finish:
                torch.ops.aten.tanh_backward.grad_input(exponentials, values, grad_input=values)
        if self.widens and will_finish:
            tile.copy_(values)

    def finish(self, tile: Tensor, top: Tensor, factor: Tensor) -> None:
        tile.mul_(factor[:, None])


class CpuKernels:
    """`head_loss_cpu.cpp`, for fp32."""

    def __init__(self, library: ctypes.CDLL, softcap: float | None) -> None:
        self.library, self.softcap = library, ctypes.c_float(softcap or 0)

    def scan(self, tile: Tensor, top: Tensor, mass: Tensor, will_finish: bool) -> None:
        self.library.scan(*self._arguments(tile, top, mass), self.softcap)

    def finish(self, tile: Tensor, top: Tensor, factor: Tensor) -> None:
        self.library.finish(*self._arguments(tile, factor))

    @staticmethod
    def _arguments(*tensors: Tensor) -> list[object]:
        assert all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)
        sizes = (*tensors[0].shape, torch.get_num_threads())
        return [*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), *map(ctypes.c_int64, sizes)]


def kernels_for(weight: Tensor, objective: Objective, tile_size: int) -> TileKernels:
    fused: TileKernels | None = None
    if weight.is_cuda and weight.dtype != torch.float64:
        fused = checked_triton_kernels(weight.device, weight.dtype, objective.softcap)
    elif weight.is_cpu and weight.dtype == torch.float32 and (library := cpu_library("head_loss")):
        fused = CpuKernels(library, objective.softcap)
    return fused or TorchKernels(weight, objective, tile_size)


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
        for kernels in (fused, TorchKernels(sample, Objective(0.0, softcap, dtype), sample.numel())):
            tile, (top, mass) = sample.clone(), torch.empty(2, 3, dtype=torch.float32, device=device)
            kernels.scan(tile, top, mass, True)
            kernels.finish(tile, top, torch.full_like(top, 0.5))
            results.append((top, mass, tile.float()))
        torch.testing.assert_close(*results, rtol=max(4 * torch.finfo(dtype).eps, 1e-4), atol=1e-5)
    except Exception as error:  # No Triton, no C compiler, an old GPU: each has its own type of error.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(f"The fused loss runs without Triton, which is slower ({reason}).", stacklevel=2)
        return None
    return fused
