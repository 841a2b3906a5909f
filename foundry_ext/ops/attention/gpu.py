"""Chooses a flash kernel on a GPU. Ours and cuDNN's are first tried on that card against the definition."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from foundry_ext.ops import FailedTrial
from foundry_ext.ops.attention.chunked import chunked_attention
from foundry_ext.ops.attention.flash import WIDTHS, flash_attention
from foundry_ext.ops.attention.pattern import Pattern

Attention = Callable[[Tensor, Tensor, Tensor, Pattern], Tensor]

_EXTRAS = ("bias", "key_mask", "documents", "softcap")
_SAMPLE_LENGTH = 320  # several tiles, and the last of the larger ones is partial
# cuDNN builds a plan for every shape, which only the long, fixed rows of pretraining repay.
_CUDNN_LENGTH = 1024


def gpu_kernel(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Attention | None:
    """None where there is no flash kernel: in float32, before Ampere, or at an unusual head width."""
    if pattern.needs_general_kernel:
        return None
    # Found by comparison, which makes it a constant even where sizes are compiled as symbols.
    widths = [width for width in WIDTHS if width == query.shape[3] == value.shape[3]]
    if not (widths and query.numel() and key.numel() and pattern.dropout < 1):
        return None
    device, dtype, width, major = query.device, query.dtype, widths[0], _generation(query.device)
    if dtype not in (torch.bfloat16, torch.float16) or major < 8:
        return None
    extras = tuple(name for name in _EXTRAS if getattr(pattern, name) is not None)
    # Above 192, some cards have no backward pass in PyTorch's kernel for some widths, or with dropout.
    if extras or pattern.window is not None or (width > 192 and (width < 256 or pattern.dropout)):
        name, extras = "Triton", (*extras, "dropout") if pattern.dropout else extras
        return flash_attention if _works(name, device, dtype, width, extras) else None
    is_long = query.shape[2] == key.shape[2] and key.shape[2] % _CUDNN_LENGTH == 0
    suits_cudnn = major >= 9 and width in (64, 128) and is_long and pattern.causal and not pattern.dropout
    if suits_cudnn and _allows_cudnn() and _works("cuDNN", device, dtype, width, ()):
        return cudnn_attention
    return torch_attention


def torch_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    # Left to itself, newer torch takes cuDNN on an H100: at any length, and even after it failed its trial.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return _sdpa(query, key, value, pattern)


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    # The output is laid out like the queries, and torch 2.7's compiler insists that it is contiguous.
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _sdpa(query.contiguous(), key, value, pattern)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """The flash kernel and cuDNN's share key heads by themselves."""
    return F.scaled_dot_product_attention(
        query, key, value, None, pattern.dropout, pattern.causal, scale=pattern.scale, enable_gqa=True
    )


@torch.compiler.assume_constant_result
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@torch.compiler.assume_constant_result
def _allows_cudnn() -> bool:
    return torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()


@torch.compiler.assume_constant_result
def _works(name: str, device: torch.device, dtype: torch.dtype, width: int, extras: tuple[str, ...]) -> bool:
    return _passes_trial(name, device, dtype, width, extras)


@functools.cache
def _passes_trial(
    name: str, device: torch.device, dtype: torch.dtype, width: int, extras: tuple[str, ...]
) -> bool:
    kernel = cudnn_attention if name == "cuDNN" else flash_attention
    # A new thread is outside the caller's autocast, checkpointing and grad mode.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(compare_with_definition, kernel, device, dtype, width, extras).exception()
    if error is not None:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        warnings.warn(
            f"The {name} attention kernel failed its trial on this GPU, so a slower one runs ({reason}).",
            FailedTrial,
            stacklevel=2,
        )
    return error is None


def compare_with_definition(
    kernel: Attention, device: torch.device, dtype: torch.dtype, width: int, extras: tuple[str, ...]
) -> None:
    """Raise unless the kernel's output and gradients are those of plain float32 attention."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    *states, grad = (drawn(2, _SAMPLE_LENGTH, heads, width).transpose(1, 2) for heads in (2, 1, 1, 2))
    index = torch.arange(_SAMPLE_LENGTH, device=device)[None]
    samples: dict[str, Any] = {
        "bias": drawn(2, 2 * _SAMPLE_LENGTH - 1).float().requires_grad_(),
        "key_mask": index % 7 != 3,
        "documents": (index >= 50).int(),
        "softcap": 2.0,
        "dropout": 1e-9,  # runs that code, and drops nothing
    }
    pattern = replace(Pattern(width**-0.5, causal=True), **{name: samples[name] for name in extras})

    def results(function: Attention, kind: torch.dtype, pattern: Pattern) -> list[Tensor]:
        leaves = [tensor.detach().to(kind).requires_grad_() for tensor in states]
        # A block's recomputation has no trial, and must draw the dropout that its forward pass drew.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            output = function(leaves[0], leaves[1], leaves[2], pattern)
        leaves += [] if pattern.bias is None else [pattern.bias]
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread may be the caller
            return [output, *torch.autograd.grad(output, leaves, grad.to(kind))]

    exact = results(chunked_attention, torch.float32, replace(pattern, dropout=0.0))
    for got, want in zip(results(kernel, dtype, pattern), exact, strict=True):
        error = (got - want).norm() / want.norm()
        torch.testing.assert_close(error, torch.zeros_like(error), rtol=0, atol=2e-2)
