"""The compiled CPU kernel as a pair of custom operators, which `torch.compile` calls as they are."""

import ctypes
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from foundry_ext.ops.attention.pattern import Pattern, key_spans
from foundry_ext.ops.cpu_build import cpu_library

_TILE = 64  # as in attention_cpu.cpp


@torch.compiler.assume_constant_result
def cpu_kernel_is_available() -> bool:
    return cpu_library() is not None


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    # The backward pass derives the same dropout mask from this seed.
    seed = torch.randint(2**62, (), device="cpu") if pattern.dropout else None
    tensors = (pattern.bias, pattern.key_mask, pattern.documents, pattern.query_documents, seed)
    settings = (pattern.scale, pattern.causal, pattern.window, pattern.softcap, pattern.dropout)
    return _forward(query, key, value, *tensors, *settings, pattern.lookahead, pattern.shared_from)[0]


class _View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


_VIEWS = (
    *("query", "key", "value", "output", "statistics", "first", "stop", "real_before", "bias"),
    *("grad_output", "grad_query", "grad_key", "grad_value", "grad_bias"),
)


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, _View) for name in _VIEWS),
        ("sizes", ctypes.c_int64 * 7),
        *((name, ctypes.c_int64) for name in ("splits", "threads", "seed")),
        *((name, ctypes.c_double) for name in ("scale", "softcap", "dropout")),
    )


def _launch(pattern: Pattern, seed: Tensor | None, splits: int, **tensors: Tensor) -> None:
    """Results are written into `tensors`, so those must have the working dtype and a contiguous last axis."""
    batch, heads, queries, key_width = tensors["query"].shape
    _, key_heads, keys, value_width = tensors["value"].shape
    dtype = _working_dtype(tensors["query"])
    if pattern.bias is not None:
        tensors["bias"] = F.pad(pattern.bias.flip(1), (0, _TILE)).contiguous()[None]
    for name, tensor in tensors.items():
        tensors[name] = (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).to(dtype)
    real = (
        torch.ones(1, keys, dtype=torch.bool, device="cpu") if pattern.key_mask is None else pattern.key_mask
    )
    first, stop = key_spans(pattern, queries, keys, real.device)
    real_before = F.pad(real.cumsum(1), (1, 0))[:, None]
    for name, counts in {"first": first, "stop": stop, "real_before": real_before}.items():
        tensors[name] = counts.int().contiguous().expand(batch, -1, -1)

    call = _Call(
        sizes=(batch, heads, key_heads, queries, keys, key_width, value_width),
        splits=splits,
        threads=torch.get_num_threads(),
        seed=0 if seed is None else int(seed),
        scale=pattern.scale,
        softcap=pattern.softcap or 0.0,
        dropout=pattern.dropout,
        **{name: _View(tensor.data_ptr(), tensor.stride()[:3]) for name, tensor in tensors.items()},
    )
    library = cpu_library()
    if library is None:
        raise RuntimeError("The CPU attention kernel is not built; `attention` picks one that is available.")
    if library.attention(ctypes.byref(call), dtype == torch.float64, "grad_output" in tensors):
        raise MemoryError(f"Out of memory in attention over {keys} keys. Lower the microbatch size.")


def _splits(key: Tensor) -> int:
    """How many tasks share a key head: one, unless that would leave threads idle for much of the call."""
    tasks, threads = key.shape[0] * key.shape[1], torch.get_num_threads()
    return next(n for n in range(1, threads + 1) if -(tasks * n) % threads <= tasks * n // 8)


def _working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _length_first(like: Tensor, dtype: torch.dtype, width: int | None = None, copies: int = 1) -> Tensor:
    """An empty [batch, heads, length, width], stored as the projections around attention want it."""
    batch, heads, length, own_width = like.shape
    return like.new_empty(batch * copies, length, heads, width or own_width, dtype=dtype).transpose(1, 2)


@torch.library.custom_op("foundry_ext::cpu_attention", mutates_args=(), device_types="cpu")
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    documents: Tensor | None,
    query_documents: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    dropout: float,
    lookahead: int | None,
    shared_from: int | None,
) -> tuple[Tensor, Tensor]:
    masks = (key_mask, documents, query_documents)
    pattern = Pattern(scale, causal, window, softcap, dropout, bias, *masks, lookahead, shared_from)
    output = _length_first(query, _working_dtype(query), value.shape[3])
    statistics = output.new_empty(*query.shape[:3], 2)
    _launch(
        pattern, seed, _splits(key), query=query, key=key, value=value, output=output, statistics=statistics
    )
    return output.to(query.dtype), statistics


@torch.library.custom_op("foundry_ext::cpu_attention_backward", mutates_args=(), device_types="cpu")
def _backward(
    grad_output: Tensor,
    output: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    documents: Tensor | None,
    query_documents: Tensor | None,
    seed: Tensor | None,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    dropout: float,
    lookahead: int | None,
    shared_from: int | None,
) -> list[Tensor]:
    masks = (key_mask, documents, query_documents)
    pattern = Pattern(scale, causal, window, softcap, dropout, bias, *masks, lookahead, shared_from)
    dtype, splits = statistics.dtype, _splits(key)
    # Each task sums into memory of its own, so the result doesn't depend on which thread ran it.
    grads = {
        "grad_query": _length_first(query, dtype),
        "grad_key": _length_first(key, dtype, copies=splits),
        "grad_value": _length_first(value, dtype, copies=splits),
    }
    if bias is not None:
        grads["grad_bias"] = statistics.new_zeros(len(query) * splits, len(bias), bias.shape[1] + _TILE)
    saved = {"query": query, "key": key, "value": value, "output": output, "statistics": statistics}
    _launch(pattern, seed, splits, grad_output=grad_output, **saved, **grads)
    if splits > 1:
        for name in ("grad_key", "grad_value"):
            grads[name] = grads[name].transpose(1, 2).unflatten(0, (-1, splits)).sum(1).transpose(1, 2)
    results = [grads[name].to(query.dtype) for name in ("grad_query", "grad_key", "grad_value")]
    if bias is not None:
        results.append(grads["grad_bias"].sum(0)[:, :-_TILE].flip(1).to(bias.dtype).contiguous())
    return results


@_forward.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    statistics = query.new_empty(*query.shape[:3], 2, dtype=_working_dtype(query))
    return _length_first(query, query.dtype, value.shape[3]), statistics


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    *states, bias = arguments[3:7]
    grads = [_length_first(tensor, tensor.dtype) for tensor in states]
    return grads if bias is None else [*grads, bias.new_empty(bias.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.settings = inputs[8:]


def _differentiate(ctx: Any, grad_output: Tensor, grad_statistics: Tensor) -> tuple[Tensor | None, ...]:
    grads = _backward(grad_output, *ctx.saved_tensors, *ctx.settings)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_forward.register_autograd(_differentiate, setup_context=_save)


# These are eager attention's counts: hidden keys are included, and recomputed scores are not.
@register_flop_formula(torch.ops.foundry_ext.cpu_attention)
def _forward_flops(query: torch.Size, key: torch.Size, value: torch.Size, *rest: Any, **named: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (key[3] + value[3])


@register_flop_formula(torch.ops.foundry_ext.cpu_attention_backward)
def _backward_flops(*shapes: Any, **named: Any) -> int:
    return 2 * _forward_flops(*shapes[3:])
