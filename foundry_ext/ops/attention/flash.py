"""The Triton flash kernels as a pair of custom operators, which `torch.compile` calls as they are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foundry_ext.ops.attention.pattern import Pattern

WIDTHS = tuple(range(16, 257, 16))
_BIAS_GROUPS = 8  # of rows; enough programs to fill a card


class Tiles(NamedTuple):
    size: int  # the tokens that a program owns
    step: int  # the other side's tokens that it takes at a time
    num_warps: int
    num_stages: int


class Tiling(NamedTuple):
    forward: Tiles
    query: Tiles
    key: Tiles
    bias: Tiles


def _tiling(*tiles: tuple[int, int, int, int]) -> Tiling:
    return Tiling(*(Tiles(*each) for each in tiles))


# By the shared memory that a program may have, in KiB, and by head width. They are chosen to fit that and
# the registers: `benchmarks/gpu_counts.py --kernels` shows both.
_TILINGS = {
    227: {  # H100
        64: _tiling((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2)),
        128: _tiling((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2)),
        256: _tiling((128, 32, 8, 2), (128, 16, 8, 3), (32, 32, 8, 2), (32, 32, 4, 1)),
    },
    163: {  # A100
        64: _tiling((128, 32, 8, 3), (128, 32, 8, 3), (64, 32, 4, 3), (64, 64, 4, 2)),
        128: _tiling((128, 64, 8, 2), (64, 32, 8, 2), (64, 32, 8, 2), (64, 64, 4, 1)),
        256: _tiling((64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2), (32, 32, 4, 1)),
    },
    0: {  # 99 KiB on sm_86, sm_89 and sm_120
        64: _tiling((128, 32, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2), (64, 64, 4, 1)),
        128: _tiling((128, 32, 8, 2), (64, 32, 8, 2), (64, 32, 8, 2), (32, 32, 4, 1)),
        256: _tiling((32, 32, 8, 1), (32, 32, 8, 1), (32, 32, 8, 1), (32, 32, 4, 1)),
    },
}


def shared_memory(device: torch.device) -> int:
    """The KiB that one program may use."""
    major, minor = torch.cuda.get_device_capability(device)
    return 227 if major in (9, 10) else 163 if (major, minor) == (8, 0) else 99


def tiling_for(device: torch.device, width: int) -> Tiling:
    by_width = next(table for least, table in _TILINGS.items() if shared_memory(device) >= least)
    return next(tiling for most, tiling in by_width.items() if width <= most)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    if pattern.needs_general_kernel:
        raise ValueError("The Triton kernels take neither shared keys nor the queries' own documents.")
    batch = len(query)
    # The projections store states length first, so as a rule nothing is copied.
    states = (tensor.transpose(1, 2).contiguous() for tensor in (query, key, value))
    bias = None if pattern.bias is None else pattern.bias.float().contiguous()
    masks = (
        None if mask is None else mask.expand(batch, -1).to(dtype).contiguous()
        for mask, dtype in ((pattern.key_mask, torch.bool), (pattern.documents, torch.int32))
    )
    seed = torch.randint(2**31, (1,), device=query.device) if pattern.dropout else None
    settings = (pattern.scale, pattern.keys_ahead, pattern.window, pattern.softcap, pattern.dropout)
    return _forward(*states, bias, *masks, seed, *settings)[0].transpose(1, 2)


class _Launcher:
    """Holds what the four kernels have in common."""

    def __init__(
        self, query: Tensor, key: Tensor, tensors: tuple[Tensor | None, ...], *settings: Any
    ) -> None:
        scale, ahead, window, softcap, dropout = settings
        (self.batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
        self.tiling, self._query = tiling_for(query.device, width), query
        distances = (-keys if ahead is None else -ahead, window - 1 if window else queries)
        sizes = (self.batch, queries, keys, heads, key_heads, *distances)
        padded = 1 << (width - 1).bit_length()
        self._shared = (*map(_dense, tensors), *sizes, scale, softcap, dropout, width, padded)

    def __call__(self, name: str, tiles: Tiles, grid: tuple[int, int, int], *tensors: Tensor) -> None:
        from foundry_ext.ops.attention import triton_kernels  # Triton comes only with torch's GPU builds

        with torch.cuda.device_of(self._query):
            getattr(triton_kernels, name)[grid](*tensors, *self._shared, **tiles._asdict())

    def over(self, states: Tensor, name: str, tiles: Tiles, *tensors: Tensor) -> None:
        """One program for each tile of tokens, head and row of `states`."""
        self(name, tiles, (-(-states.shape[1] // tiles.size), states.shape[2], self.batch), *tensors)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@torch.library.custom_op("foundry_ext::flash_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    documents: Tensor | None,
    seed: Tensor | None,
    scale: float,
    ahead: int | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    launch = _Launcher(query, key, (bias, key_mask, documents, seed), scale, ahead, window, softcap, dropout)
    states, results = (tensor.contiguous() for tensor in (query, key, value)), _empty_results(query)
    launch.over(query, "flash_forward", launch.tiling.forward, *states, *results)
    return results


@torch.library.custom_op("foundry_ext::flash_attention_backward", mutates_args=())
def _backward(
    states: list[Tensor],
    bias: Tensor | None,
    key_mask: Tensor | None,
    documents: Tensor | None,
    seed: Tensor | None,
    scale: float,
    ahead: int | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
    trains_bias: bool,
) -> list[Tensor]:
    query, key, value, output, log_sums, grad_output = (tensor.contiguous() for tensor in states)
    launch = _Launcher(query, key, (bias, key_mask, documents, seed), scale, ahead, window, softcap, dropout)
    inputs = (query, key, value, grad_output, log_sums, torch.empty_like(log_sums))
    grads = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
    launch.over(query, "flash_query_gradient", launch.tiling.query, *inputs, output, grads[0])
    launch.over(key, "flash_key_gradients", launch.tiling.key, *inputs, *grads[1:])
    if bias is not None and trains_bias:
        tiles, groups = launch.tiling.bias, min(len(query), _BIAS_GROUPS)
        diagonals = sum(-(-tensor.shape[1] // tiles.size) for tensor in (query, key)) - 1
        sums = bias.new_zeros(groups, len(bias), tiles.size, bias.shape[1])
        launch("flash_bias_gradient", tiles, (diagonals, len(bias), groups), *inputs, sums)
        grads.append(sums.sum((0, 2)))
    return grads


@_forward.register_fake
def _empty_results(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = query.shape
    return query.new_empty(query.shape), query.new_empty(batch, heads, queries, dtype=torch.float32)


@_backward.register_fake
def _empty_gradients(states: list[Tensor], bias: Tensor, *rest: Any) -> list[Tensor]:
    trains_bias = rest[-1]
    return [tensor.new_empty(tensor.shape) for tensor in (*states[:3], *[bias] * trains_bias)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:7])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[7:]


def _gradients(ctx: Any, grad_output: Tensor, grad_log_sums: None) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad
    grads = _backward([*saved[:5], grad_output], *saved[5:], *ctx.settings, needed[3])
    return *grads, *[None] * (len(needed) - len(grads))


_forward.register_autograd(_gradients, setup_context=_keep)
