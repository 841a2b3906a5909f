"""The fused loss for CPUs and GPUs: counted tokens only, a block of rows at a time, in one reused buffer.

A block's logits are made in tiles of the vocabulary, and each tile is exponentiated while it is still in
the cache. Once the block's log-sum-exp is known, each tile becomes its own gradient and goes through the
two backward matmuls. That is three matmuls in all, as many as plain autograd needs.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from foundry_ext.ops.loss.kernels import kernels_for
from foundry_ext.ops.loss.terms import IGNORE_INDEX, Gradients, LossOptions, Sums
from foundry_ext.ops.observers import observers


class Tiling(NamedTuple):
    most_rows: int
    most_bytes: int  # of one block's logits
    tile_logits: int


CPU_TILING = Tiling(most_rows=512, most_bytes=2**28, tile_logits=2**19)
GPU_TILING = Tiling(most_rows=4096, most_bytes=2**29, tile_logits=2**25)
# `addmm` accumulates the weight's gradient in the matmul's dtype. In 16 bits each addition loses precision,
# so after this many blocks the running sum is moved into an fp32 one.
MAX_16_BIT_ADDITIONS = 8


class _Tile(NamedTuple):
    logits: Tensor  # [rows, columns], divided by the soft-cap
    columns: slice
    target_rows: slice  # the rows whose target is among these columns
    target_columns: Tensor | None  # [target rows, 1]


def tiled_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: LossOptions,
    needs_grad: tuple[bool, bool, bool],
) -> tuple[Sums, Gradients]:
    """The loss and its gradients, a block of tokens at a time."""
    shard, accum = options.shard, options.accum_dtype
    flat_targets = targets.flatten()
    positions = (flat_targets != IGNORE_INDEX).nonzero().squeeze(1)
    # With the tokens sorted by target, those whose target falls in one tile are a contiguous slice.
    labels, order = flat_targets[positions].sort(stable=True)
    positions, count = positions[order], len(order)
    host_labels = labels.tolist()
    vocabulary = _whole_vocabulary(weight, options)
    if count and (host_labels[0] < 0 or host_labels[-1] >= vocabulary):
        raise ValueError(
            f"Label {host_labels[0] if host_labels[0] < 0 else host_labels[-1]} is outside the model's "
            f"vocabulary of {vocabulary}. Use the tokenizer that belongs to the model, or a larger "
            f"vocab_size; only {IGNORE_INDEX} marks a label to ignore."
        )

    # Every rank must cut the same blocks, so their size can't depend on this rank's own shard.
    widest = math.ceil(vocabulary / (shard.group.size() if shard else 1))
    tiling = CPU_TILING if hidden.device.type == "cpu" else GPU_TILING
    rows, width = _block_shape(count, widest, options.matmul_dtype.itemsize, tiling)
    head = _Head(weight, bias, options, needs_grad, rows, width)
    flat_hidden = hidden.flatten(0, 1)
    grad_hidden = flat_hidden.new_zeros(flat_hidden.shape, dtype=accum) if needs_grad[0] else None
    per_token = hidden.new_empty((3, count), dtype=accum)
    for start in range(0, count, rows):
        block = slice(start, start + rows)
        states = flat_hidden[positions[block]].to(options.matmul_dtype)
        per_token[:, block], grad_states = head.score(states, labels[block], host_labels[block])
        if grad_hidden is not None and grad_states is not None:
            grad_hidden.index_copy_(0, positions[block], grad_states)

    if grad_hidden is not None:
        if shard is not None:
            grad_hidden = grad_hidden.to(options.matmul_dtype)  # the type of any linear layer's gradient
            dist.all_reduce(grad_hidden, group=shard.group)
            grad_hidden = grad_hidden.to(accum)
        grad_hidden = grad_hidden.view(hidden.shape)
    cross_entropy, squares, correct = (terms.sum() for terms in per_token)
    return (cross_entropy, squares, correct), (grad_hidden, head.weight_gradient(), head.grad_bias)


def _whole_vocabulary(weight: Tensor, options: LossOptions) -> int:
    if options.shard is None:
        return len(weight)
    size = torch.tensor(len(weight), device=weight.device)
    dist.all_reduce(size, group=options.shard.group)
    return int(size)


def _block_shape(count: int, vocabulary: int, itemsize: int, tiling: Tiling) -> tuple[int, int]:
    """A block's rows and a tile's columns. The tokens are split evenly into two or more blocks."""
    limit = max(1, min(tiling.most_rows, tiling.most_bytes // (vocabulary * itemsize)))
    if limit > 64:
        limit -= limit % 64
    rows = max(1, math.ceil(count / max(2, math.ceil(count / limit))))
    if rows > 16:
        rows = min(limit, math.ceil(rows / 16) * 16)  # Matrix kernels work in panels of 16.
    return rows, max(1, tiling.tile_logits // rows // 128) * 128


class _Head:
    """The buffer of logits and the running gradients of one call."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        options: LossOptions,
        needs_grad: tuple[bool, bool, bool],
        rows: int,
        width: int,
    ) -> None:
        self.options, self.needs_grad, self.width = options, needs_grad, width
        self.weight = weight.to(options.matmul_dtype)
        self.bias = None if bias is None else bias.to(options.matmul_dtype)
        self.first_id = options.shard.start if options.shard else 0
        self.kernels = kernels_for(self.weight, options, rows * min(width, len(weight)))
        # The gradients need all of a block's tiles. The loss alone needs one at a time.
        self.keeps_tiles = any(needs_grad)
        kept_columns = len(weight) if self.keeps_tiles else min(width, len(weight))
        self.buffer = self.weight.new_empty(rows * kept_columns)
        self.grad_bias = weight.new_zeros(len(weight), dtype=options.accum_dtype) if needs_grad[2] else None
        self.grad_weight = self.weight.new_empty(weight.shape) if needs_grad[1] else None
        self.blocks_in_sum = 0
        self.earlier_sums: Tensor | None = None

    def score(self, states: Tensor, labels: Tensor, host_labels: list[int]) -> tuple[Tensor, Tensor | None]:
        """Each row's (cross-entropy, log-sum-exp², correct), and the gradient of `states`."""
        options, softcap = self.options, self.options.softcap
        starts = range(0, len(self.weight), self.width)
        # For each tile and row: the largest logit, the sum of exponentials relative to it, the target's
        # logit, and whether the target is the argmax. One extra, empty tile lets a shard have no columns.
        summaries = states.new_zeros((4, len(starts) + 1, len(states)), dtype=options.accum_dtype)
        row_maxes, sum_exps, target_logits, is_argmax = summaries
        row_maxes[-1] = -math.inf
        tiles = []
        for index, start in enumerate(starts):
            tile = self._make_tile(states, start, labels, host_labels)
            if tile.target_columns is not None:
                logits = tile.logits[tile.target_rows]
                target_logits[index, tile.target_rows] = logits.gather(1, tile.target_columns)[:, 0]
                is_argmax[index, tile.target_rows] = logits.argmax(1) == tile.target_columns[:, 0]
            self.kernels.scan(tile.logits, row_maxes[index], sum_exps[index], self.keeps_tiles)
            tiles.append(tile)

        row_max, sum_exp, target_logit, correct = self._across_shards(self._merge(summaries))
        log_z = self._cap(row_max) + sum_exp.log()
        for observer in observers:
            observer.see_head(log_z)
        cross_entropy = log_z - self._cap(target_logit)
        terms = torch.stack([cross_entropy, log_z.square(), correct])
        if not self.keeps_tiles:
            return terms, None

        scale = options.probability_scale(log_z)
        # The target's gradient is p - 1, which cancels when p is near 1, so it is computed here in fp32.
        at_target = scale * (-cross_entropy).exp() - options.cross_entropy_scale
        if softcap is not None:
            at_target *= 1 - target_logit.tanh().square()
        factors = (self._cap(row_maxes) - log_z).exp_().mul_(scale)
        at_target = at_target.to(states.dtype)[:, None]
        grad_states = self._start_block(states)
        for index, tile in enumerate(tiles):
            self.kernels.finish(tile.logits, row_maxes[index], factors[index])
            if tile.target_columns is not None:
                tile.logits[tile.target_rows].scatter_(1, tile.target_columns, at_target[tile.target_rows])
            self._add_gradients(tile, states, grad_states)
        self.blocks_in_sum += 1
        return terms, grad_states

    def weight_gradient(self) -> Tensor | None:
        if self.grad_weight is None:
            return None
        if self.blocks_in_sum == 0:
            return self.grad_weight.zero_()
        return self.grad_weight if self.earlier_sums is None else self.earlier_sums.add_(self.grad_weight)

    def _make_tile(self, states: Tensor, start: int, labels: Tensor, host_labels: list[int]) -> _Tile:
        rows, stop = len(states), min(start + self.width, len(self.weight))
        offset = rows * start if self.keeps_tiles else 0
        logits = self.buffer[offset : offset + rows * (stop - start)].view(rows, -1)
        shrink = 1 / (self.options.softcap or 1)
        weight = self.weight[start:stop]
        if self.bias is None:
            logits.addmm_(states, weight.T, beta=0, alpha=shrink)
        else:
            torch.addmm(self.bias[start:stop], states, weight.T, beta=shrink, alpha=shrink, out=logits)
        first, last = (bisect_left(host_labels, self.first_id + edge) for edge in (start, stop))
        target_columns = labels[first:last, None] - (self.first_id + start) if last > first else None
        return _Tile(logits, slice(start, stop), slice(first, last), target_columns)

    def _cap(self, logits: Tensor) -> Tensor:
        softcap = self.options.softcap
        return logits if softcap is None else logits.tanh() * softcap

    def _merge(self, summaries: Tensor) -> Tensor:
        """Summaries [4, parts, rows] of consecutive parts of the vocabulary, as one [4, rows]."""
        row_maxes, sum_exps, target_logits, is_argmax = summaries
        row_max, first_max = row_maxes.max(0)
        floor = torch.finfo(row_max.dtype).min  # -inf minus -inf would be NaN
        sum_exp = (sum_exps * (self._cap(row_maxes) - self._cap(row_max).clamp(min=floor)).exp()).sum(0)
        return torch.stack([row_max, sum_exp, target_logits.sum(0), is_argmax.gather(0, first_max[None])[0]])

    def _across_shards(self, summary: Tensor) -> Tensor:
        shard = self.options.shard
        if shard is None:
            return summary
        parts = [torch.empty_like(summary) for _ in range(shard.group.size())]
        dist.all_gather(parts, summary, group=shard.group)
        return self._merge(torch.stack(parts, dim=1))

    def _start_block(self, states: Tensor) -> Tensor | None:
        """Flush the weight's 16-bit sum to fp32 when due, and return a zeroed gradient for `states`."""
        accum = self.options.accum_dtype
        if (
            self.grad_weight is not None
            and states.dtype != accum
            and self.blocks_in_sum == MAX_16_BIT_ADDITIONS
        ):
            if self.earlier_sums is None:
                self.earlier_sums = self.grad_weight.to(accum)
            else:
                self.earlier_sums += self.grad_weight
            self.blocks_in_sum = 0
        return torch.zeros_like(states, dtype=accum) if self.needs_grad[0] else None

    def _add_gradients(self, tile: _Tile, states: Tensor, grad_states: Tensor | None) -> None:
        if grad_states is not None and grad_states.dtype == states.dtype:
            grad_states.addmm_(tile.logits, self.weight[tile.columns])
        elif grad_states is not None:
            grad_states += tile.logits @ self.weight[tile.columns]
        if self.grad_weight is not None:
            # beta=0 overwrites, which saves zeroing the gradient first.
            self.grad_weight[tile.columns].addmm_(tile.logits.T, states, beta=min(self.blocks_in_sum, 1))
        if self.grad_bias is not None:
            self.grad_bias[tile.columns] += tile.logits.sum(0, dtype=self.grad_bias.dtype)
