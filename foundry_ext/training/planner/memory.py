"""A device's peak memory, from a model's sizes and a way to lay it out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.layout import Layout, heads_per_context_rank
from foundry_ext.config.placement import Placement
from foundry_ext.ops.loss import static, tiled


class SavedActivations(NamedTuple):
    """Bytes that a forward pass keeps for each row, by where they lie relative to tensor-parallel layers."""

    norms: float  # outside those layers
    entry: float  # the input of a column-wise layer
    repeated: float  # that input again, cast for the next such layer; tensor parallelism casts it once
    split: float  # between a column-wise layer and a row-wise one
    weight_copies: float  # what autocast makes, for all rows together

    def size(self, rows: float, tensor: int, with_copies: bool, splits_norms: bool = False) -> float:
        per_row = self.norms / (tensor if splits_norms else 1) + self.entry + self.split / tensor
        if tensor == 1:
            per_row += self.repeated
        return rows * per_row + (self.weight_copies / tensor if with_copies else 0)


class Stack(NamedTuple):
    """A run of like blocks, such as an encoder."""

    depth: int
    saved_per_block: SavedActivations
    input_per_row: float  # all that a recomputed block keeps
    products_per_row: float  # the results of its linear layers


class ParameterBytes(NamedTuple):
    """The bytes of a group of parameters, and of what training them takes."""

    weights: float
    gradients: float
    optimizer: float


class Heads(NamedTuple):
    """A decoder's attention heads."""

    queries: int
    keys: int
    bytes_per_row: float  # of one head's queries

    def repeated_per_row(self, layout: Layout) -> float:
        """What a context rank keeps beyond its even share, as it attends with whole heads."""
        queries, keys = self.queries // layout.tensor, self.keys // layout.tensor
        own = sum(heads_per_context_rank(queries, keys, layout.context))
        # Queries and outputs, and keys and values. The output is kept again once it is back with its tokens.
        extra = 2 * (own - (queries + keys) / layout.context) + queries / layout.context
        return extra * self.bytes_per_row


@dataclass(frozen=True)
class Footprint:
    """What the estimate needs to know about a model."""

    blocks: ParameterBytes
    rest: ParameterBytes  # embeddings, final norms and the head
    head: ParameterBytes
    stacks: list[Stack]
    saved_outside_blocks: SavedActivations
    labels_per_row: int
    vocabulary: int
    fuses_head: bool
    compute_scale: float  # the size of a weight in the compute type, as a share of its stored size
    splits_norms: bool  # under tensor parallelism
    heads: Heads | None  # where context parallelism can split the model

    @property
    def depth(self) -> int:
        return sum(stack.depth for stack in self.stacks) or 1

    def saved_by_block(self, stack: Stack, rows: int, layout: Layout, with_copies: bool) -> float:
        """On one device."""
        share = rows / layout.context
        size = stack.saved_per_block.size(share, layout.tensor, with_copies, self.splits_norms)
        if self.heads and layout.context > 1:
            size += rows * self.heads.repeated_per_row(layout)
        return size

    def held(self, layout: Layout, with_blocks: bool = True) -> ParameterBytes:
        """On each tensor-parallel device of the fullest pipeline stage, before data-parallel sharding."""
        share = math.ceil(self.depth / layout.pipeline) / self.depth if with_blocks else 0
        sizes = []
        for blocks, rest, head in zip(self.blocks, self.rest, self.head, strict=True):
            outside = rest if layout.pipeline == 1 else max(head, rest - head)
            sizes.append((blocks * share + outside) / layout.tensor)
        return ParameterBytes(*sizes)


def step_memory(model: Footprint, config: RunConfig, run: Placement) -> dict[str, float]:
    """Bytes by part on the fullest device, at the fullest moment of a step.

    That is either the start of the backward pass, with all activations alive, or its end, with all gradients.
    """
    layout = run.layout
    offloaded = config.parallelism.cpu_offload and run.device_type != "cpu"
    is_sharded = layout.weight_shards > 1 or offloaded
    weights, gradients, optimizer = (0 if offloaded else n / layout.weight_shards for n in model.held(layout))
    outside_blocks = model.held(layout, with_blocks=False)
    head_gradient = model.head.gradients / layout.tensor

    gathered = 0.0
    if is_sharded:
        block, block_gradient, _ = (size / model.depth / layout.tensor for size in model.blocks)
        # One block is in use, and the next is prefetched.
        in_use = 2 if config.parallelism.reshard_after_forward else math.ceil(model.depth / layout.pipeline)
        gathered = outside_blocks.weights + in_use * block * model.compute_scale
        gathered += block_gradient * (1 + model.compute_scale)  # whole, and again in the reduction's buffer

    # Unless it is the step's first, the head's new gradient lies beside those of earlier microbatches.
    earlier = gradients if run.microbatches > 1 or layout.replicate > 1 else 0.0
    at_start = {
        "weights": weights,
        "gradients": earlier + head_gradient,
        "optimizer": optimizer,
        "activations": _activations(model, config, run, with_copies=not is_sharded),
        "loss": _fused_loss(model, run) if model.fuses_head else 0.0,
        "gathered weights": gathered,
    }
    if is_sharded:  # The embeddings' gradients come last, and are whole until a buffer has reduced them.
        gradients += 2 * outside_blocks.gradients
    elif run.microbatches > 1:
        gradients += head_gradient
    at_end = {**at_start, "gradients": gradients, "activations": 0.0, "loss": 0.0}
    return max(at_start, at_end, key=lambda parts: sum(parts.values()))


def _fused_loss(model: Footprint, run: Placement) -> float:
    """The logits that it works on at a time, and its copies of the head in the compute type."""
    labels = run.microbatch_size * model.labels_per_row / run.layout.context
    vocabulary, item_size = model.vocabulary / run.layout.tensor, 4 if run.precision == "fp32" else 2
    if DEVICE_TYPES[run.device_type].is_spmd:  # a slice and its gradient
        size = 2 * item_size * labels * vocabulary / static.slice_count(labels * vocabulary)
    else:
        tiling = tiled.CPU_TILING if run.device_type == "cpu" else tiled.GPU_TILING
        size = min(tiling.most_bytes, min(tiling.most_rows, labels / 2) * vocabulary * item_size)
    if model.compute_scale < 1:
        size += (model.head.weights + model.head.gradients) / run.layout.tensor * model.compute_scale
    return size


def _activations(model: Footprint, config: RunConfig, run: Placement, with_copies: bool) -> float:
    layout, selective = run.layout, config.activation_checkpointing == "selective"
    in_blocks, largest_block = 0.0, 0.0
    rows = run.microbatch_size / layout.context
    input_rows = rows / layout.tensor if model.splits_norms else rows
    for stack in model.stacks:
        kept = model.saved_by_block(stack, run.microbatch_size, layout, with_copies)
        largest_block = max(largest_block, kept)
        if selective:  # It keeps its input, its products, and attention's output, which is as wide as that.
            cast_input = stack.input_per_row * model.compute_scale
            kept = rows * (stack.input_per_row + (stack.products_per_row + cast_input) / layout.tensor)
            if layout.tensor > 1:  # the two row-wise layers' partial sums and totals are whole
                kept += rows * 4 * cast_input
        recomputed = math.ceil(stack.depth / config.recompute_every) if config.recompute_every else 0
        in_blocks += (stack.depth - recomputed) * kept + recomputed * stack.input_per_row * input_rows
    in_flight = min(run.microbatches, layout.pipeline)
    if layout.pipeline > 1 and config.parallelism.pipeline_schedule == "gpipe":
        in_flight = run.microbatches
    # The backward pass works on gradients about half the size of what a block kept. Without the fused loss,
    # it has two more float32 tensors the size of the logits.
    logits = run.microbatch_size * model.labels_per_row * model.vocabulary
    working = largest_block / 2 if model.fuses_head else 2 * 4 * logits
    if config.activation_checkpointing:
        working += largest_block  # the one that is being recomputed
    outside = model.saved_outside_blocks.size(rows, layout.tensor, with_copies)
    return in_flight * in_blocks / layout.pipeline + outside + working
