"""The fused loss for CPUs and GPUs: counted tokens only, a block of rows at a time, in one reused buffer.

A block's logits are made in tiles of the vocabulary, and each tile is exponentiated while it is still in
the cache. Once the block's log-sum-exp is known, each tile becomes its own gradient and goes through the
two backward products. That is three products in all, as many as plain autograd needs.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from foundry_ext.ops.loss.kernels import kernels_for
from foundry_ext.ops.loss.terms import IGNORE_INDEX, Gradients, Objective


class Tiling(NamedTuple):
    most_rows: int
    most_bytes: int  # of one block's logits
    tile_logits: int


CPU_TILING = Tiling(most_rows=512, most_bytes=2**28, tile_logits=2**19)
GPU_TILING = Tiling(most_rows=4096, most_bytes=2**29, tile_logits=2**25)
# A product can only add to a tensor of its own type. Each addition to a 16-bit sum rounds it, so after
# this many blocks the sum is moved into an fp32 one.
MOST_ROUNDINGS = 8


class _Tile(NamedTuple):
    logits: Tensor  # [rows, columns], divided by the soft-cap
    columns: slice
    owned: slice  # the rows whose target is among these columns
    target_columns: Tensor | None  # [owned rows, 1]


def sweep_tiled(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    objective: Objective,
    wanted: tuple[bool, bool, bool],
) -> tuple[tuple[Tensor, ...], Gradients]:
    """(cross-entropy, z-loss, correct, count) and the wanted gradients."""
    shard, exact = objective.shard, objective.exact_dtype
    flat_targets = targets.flatten()
    positions = (flat_targets != IGNORE_INDEX).nonzero().squeeze(1)
    # In order of target, the rows that a tile owns are a slice, and most tiles own none.
    labels, order = flat_targets[positions].sort(stable=True)
    positions, count = positions[order], len(order)
    host_labels = labels.tolist()
    vocabulary = _whole_vocabulary(weight, objective)
    if count and (host_labels[0] < 0 or host_labels[-1] >= vocabulary):
        raise ValueError(
            f"Label {host_labels[0] if host_labels[0] < 0 else host_labels[-1]} is outside the model's "
            f"vocabulary of {vocabulary}. Use the tokenizer that belongs to the model, or a larger "
            f"vocab_size; only {IGNORE_INDEX} marks a label to ignore."
        )

    # Sized from the whole vocabulary, so that uneven shards agree on the blocks.
    widest = math.ceil(vocabulary / (shard.group.size() if shard else 1))
    tiling = CPU_TILING if hidden.device.type == "cpu" else GPU_TILING
    rows, width = _block_shape(count, widest, objective.product_dtype.itemsize, tiling)
    head = _Head(weight, bias, objective, wanted, rows, width)
    flat_hidden = hidden.flatten(0, 1)
    of_hidden = flat_hidden.new_zeros(flat_hidden.shape, dtype=exact) if wanted[0] else None
    per_token = hidden.new_empty((3, count), dtype=exact)
    for start in range(0, count, rows):
        block = slice(start, start + rows)
        states = flat_hidden[positions[block]].to(objective.product_dtype)
        per_token[:, block], of_states = head.score(states, labels[block], host_labels[block])
        if of_hidden is not None and of_states is not None:
            of_hidden.index_copy_(0, positions[block], of_states)

    if of_hidden is not None:
        if shard is not None:
            dist.all_reduce(of_hidden, group=shard.group)
        of_hidden = of_hidden.view(hidden.shape)
    cross_entropy, squares, correct = (terms.sum() for terms in per_token)
    sums = cross_entropy, objective.z_loss * squares, correct, torch.full_like(correct, count)
    return sums, (of_hidden, head.weight_gradient(), head.of_bias)


def _whole_vocabulary(weight: Tensor, objective: Objective) -> int:
    if objective.shard is None:
        return len(weight)
    size = torch.tensor(len(weight), device=weight.device)
    dist.all_reduce(size, group=objective.shard.group)
    return int(size)


def _block_shape(count: int, vocabulary: int, itemsize: int, tiling: Tiling) -> tuple[int, int]:
    """The rows of a block and the columns of a tile: even blocks, and at least two."""
    limit = max(1, min(tiling.most_rows, tiling.most_bytes // (vocabulary * itemsize)))
    if limit > 64:
        limit -= limit % 64
    rows = max(1, math.ceil(count / max(2, math.ceil(count / limit))))
    if rows > 16:
        rows = min(limit, math.ceil(rows / 16) * 16)  # Matrix kernels work in panels of 16.
    return rows, max(1, tiling.tile_logits // rows // 128) * 128


class _Head:
    """One sweep's buffer and running gradients."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        objective: Objective,
        wanted: tuple[bool, bool, bool],
        rows: int,
        width: int,
    ) -> None:
        self.objective, self.wanted, self.width = objective, wanted, width
        self.weight = weight.to(objective.product_dtype)
        self.bias = None if bias is None else bias.to(objective.product_dtype)
        self.first_id = objective.shard.start if objective.shard else 0
        self.kernels = kernels_for(self.weight, objective, rows * min(width, len(weight)))
        # Without gradients a tile is finished with once it is scanned, and the next takes its place.
        self.keeps_tiles = any(wanted)
        kept_columns = len(weight) if self.keeps_tiles else min(width, len(weight))
        self.buffer = self.weight.new_empty(rows * kept_columns)
        self.of_bias = weight.new_zeros(len(weight), dtype=objective.exact_dtype) if wanted[2] else None
        self.of_weight = self.weight.new_empty(weight.shape) if wanted[1] else None
        self.blocks_in_sum = 0
        self.earlier_sums: Tensor | None = None

    def score(self, states: Tensor, labels: Tensor, host_labels: list[int]) -> tuple[Tensor, Tensor | None]:
        """Each row's (cross-entropy, log-sum-exp², correct), and the gradient of `states`."""
        objective, softcap = self.objective, self.objective.softcap
        starts = range(0, len(self.weight), self.width)
        # For each tile and row: the top logit, the sum of exponentials relative to it, the target's logit,
        # and whether that is the first at the top. The spare last entry lets a shard be empty.
        summaries = states.new_zeros((4, len(starts) + 1, len(states)), dtype=objective.exact_dtype)
        tops, masses, target_logits, wins = summaries
        tops[-1] = -math.inf
        tiles = []
        for index, start in enumerate(starts):
            tile = self._make_tile(states, start, labels, host_labels)
            if tile.target_columns is not None:
                owned = tile.logits[tile.owned]
                target_logits[index, tile.owned] = owned.gather(1, tile.target_columns)[:, 0]
                wins[index, tile.owned] = owned.argmax(1) == tile.target_columns[:, 0]
            self.kernels.scan(tile.logits, tops[index], masses[index], self.keeps_tiles)
            tiles.append(tile)

        top, mass, target_logit, correct = self._across_shards(self._merge(summaries))
        log_sum = self._cap(top) + mass.log()
        cross_entropy = log_sum - self._cap(target_logit)
        terms = torch.stack([cross_entropy, log_sum.square(), correct])
        if not self.keeps_tiles:
            return terms, None

        scale = objective.probability_scale(log_sum)
        # Made apart in fp32, because a likely target's gradient is the difference of two near-equal terms.
        at_target = scale * (-cross_entropy).exp() - objective.cross_entropy_scale
        if softcap is not None:
            at_target *= 1 - target_logit.tanh().square()
        factors = (self._cap(tops) - log_sum).exp_().mul_(scale)
        at_target = at_target.to(states.dtype)[:, None]
        of_states = self._start_block(states)
        for index, tile in enumerate(tiles):
            self.kernels.finish(tile.logits, tops[index], factors[index])
            if tile.target_columns is not None:
                tile.logits[tile.owned].scatter_(1, tile.target_columns, at_target[tile.owned])
            self._add_gradients(tile, states, of_states)
        self.blocks_in_sum += 1
        return terms, of_states

    def weight_gradient(self) -> Tensor | None:
        if self.of_weight is None:
            return None
        if self.blocks_in_sum == 0:
            return self.of_weight.zero_()
        return self.of_weight if self.earlier_sums is None else self.earlier_sums.add_(self.of_weight)

    def _make_tile(self, states: Tensor, start: int, labels: Tensor, host_labels: list[int]) -> _Tile:
        rows, stop = len(states), min(start + self.width, len(self.weight))
        offset = rows * start if self.keeps_tiles else 0
        logits = self.buffer[offset : offset + rows * (stop - start)].view(rows, -1)
        shrink = 1 / (self.objective.softcap or 1)
        weight = self.weight[start:stop]
        if self.bias is None:
            logits.addmm_(states, weight.T, beta=0, alpha=shrink)
        else:
            torch.addmm(self.bias[start:stop], states, weight.T, beta=shrink, alpha=shrink, out=logits)
        first, last = (bisect_left(host_labels, self.first_id + edge) for edge in (start, stop))
        target_columns = labels[first:last, None] - (self.first_id + start) if last > first else None
        return _Tile(logits, slice(start, stop), slice(first, last), target_columns)

    def _cap(self, logits: Tensor) -> Tensor:
        softcap = self.objective.softcap
        return logits if softcap is None else logits.tanh() * softcap

    def _merge(self, summaries: Tensor) -> Tensor:
        """Summaries [4, parts, rows] of consecutive parts of the vocabulary, as one [4, rows]."""
        tops, masses, target_logits, wins = summaries
        top, first_at_top = tops.max(0)
        floor = torch.finfo(top.dtype).min  # -inf less -inf would be NaN
        mass = (masses * (self._cap(tops) - self._cap(top).clamp(min=floor)).exp()).sum(0)
        return torch.stack([top, mass, target_logits.sum(0), wins.gather(0, first_at_top[None])[0]])

    def _across_shards(self, summary: Tensor) -> Tensor:
        shard = self.objective.shard
        if shard is None:
            return summary
        parts = [torch.empty_like(summary) for _ in range(shard.group.size())]
        dist.all_gather(parts, summary, group=shard.group)
        return self._merge(torch.stack(parts, dim=1))

    def _start_block(self, states: Tensor) -> Tensor | None:
        """Make room in the weight's running sum, and return a zeroed gradient for `states`."""
        exact = self.objective.exact_dtype
        if self.of_weight is not None and states.dtype != exact and self.blocks_in_sum == MOST_ROUNDINGS:
            if self.earlier_sums is None:
                self.earlier_sums = self.of_weight.to(exact)
            else:
                self.earlier_sums += self.of_weight
            self.blocks_in_sum = 0
        return torch.zeros_like(states, dtype=exact) if self.wanted[0] else None

    def _add_gradients(self, tile: _Tile, states: Tensor, of_states: Tensor | None) -> None:
        if of_states is not None and of_states.dtype == states.dtype:
            of_states.addmm_(tile.logits, self.weight[tile.columns])
        elif of_states is not None:
            of_states += tile.logits @ self.weight[tile.columns]
        if self.of_weight is not None:
            # beta=0 overwrites, which saves zeroing the gradient first.
            self.of_weight[tile.columns].addmm_(tile.logits.T, states, beta=min(self.blocks_in_sum, 1))
        if self.of_bias is not None:
            self.of_bias[tile.columns] += tile.logits.sum(0, dtype=self.of_bias.dtype)
