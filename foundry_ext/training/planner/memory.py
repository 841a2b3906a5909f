"""A device's peak memory, from a model's sizes and a way to lay it out. Imports no torch."""

import math
from dataclasses import dataclass

from foundry_ext.config import RunConfig
from foundry_ext.config.layout import Layout, heads_per_context_rank
from foundry_ext.config.placement import Placement


@dataclass(frozen=True)
class SavedActivations:
    """Bytes that a forward pass keeps for the backward pass."""

    whole_per_row: float
    split_per_row: float  # those that tensor parallelism divides
    weight_copies: float  # what autocast makes, whatever the number of rows
    norms_per_row: float = 0.0  # those of `whole_per_row` that it divides too, where it splits the norms
    recast_per_row: float = 0.0  # those of `whole_per_row` that it saves, by casting a layer's input once

    def size(self, rows: float, tensor: int, with_copies: bool, splits_norms: bool = False) -> float:
        divided = self.norms_per_row * splits_norms
        whole = self.whole_per_row - divided - self.recast_per_row * (tensor > 1)
        per_row = whole + (self.split_per_row + divided) / tensor
        return rows * per_row + with_copies * self.weight_copies / tensor


@dataclass(frozen=True)
class Stack:
    """A run of like blocks, such as an encoder."""

    depth: int
    saved_per_block: SavedActivations
    input_per_row: float  # all that a recomputed block keeps
    products_per_row: float = 0.0  # the results of its linear layers


@dataclass(frozen=True)
class ParameterBytes:
    """The bytes of a group of parameters, and of what training them takes."""

    weights: int
    gradients: int
    optimizer: int


@dataclass(frozen=True)
class Heads:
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
    splits_norms: bool = False  # under tensor parallelism
    heads: Heads | None = None  # where context parallelism can split the model

    def saved_by_block(self, stack: Stack, rows: int, layout: Layout, with_copies: bool) -> float:
        """On one device."""
        size = stack.saved_per_block.size(
            rows / layout.context, layout.tensor, with_copies, self.splits_norms
        )
        return size + (rows * self.heads.repeated_per_row(layout) if self.heads and layout.context > 1 else 0)


@dataclass(frozen=True)
class MemorySettings:
    """The settings that decide memory."""

    device_type: str
    layout: Layout
    rows: int  # in a microbatch
    microbatches: int
    recompute_every: int = 0
    reshard_after_forward: bool = True
    cpu_offload: bool = False
    pipeline_schedule: str = "1f1b"
    selective: bool = False  # the blocks that aren't recomputed whole keep only their products

    @classmethod
    def of(cls, config: RunConfig, placement: Placement) -> "MemorySettings":
        return cls(
            device_type=placement.device_type,
            layout=placement.layout,
            rows=placement.microbatch_size,
            microbatches=placement.microbatches,
            recompute_every=config.recompute_every,
            reshard_after_forward=config.parallelism.reshard_after_forward,
            cpu_offload=config.parallelism.cpu_offload,
            pipeline_schedule=config.parallelism.pipeline_schedule,
            selective=config.activation_checkpointing == "selective",
        )


def step_memory(model: Footprint, run: MemorySettings, logits_bytes: float) -> dict[str, float]:
    """Bytes by part on the fullest device, at the fullest moment of a step.

    That is either the start of the backward pass, with all activations alive, or its end, with all gradients.
    `logits_bytes` is the fused loss's working buffer.
    """
    layout = run.layout
    offloaded = run.cpu_offload and run.device_type != "cpu"
    weights, gradients, optimizer = (
        0.0 if offloaded else _held(model, layout, part) / layout.weight_shards
        for part in ("weights", "gradients", "optimizer")
    )
    block_count = sum(stack.depth for stack in model.stacks) or 1
    head_gradient = model.head.gradients / layout.tensor
    is_sharded = layout.weight_shards > 1 or offloaded

    gathered = 0.0
    if is_sharded:
        block = model.blocks.weights / block_count / layout.tensor
        block_gradient = model.blocks.gradients / block_count / layout.tensor
        # One block is in use, and the next is prefetched.
        in_use = 2 if run.reshard_after_forward else math.ceil(block_count / layout.pipeline)
        gathered = _held_outside_blocks(model, layout, "weights") + in_use * block * model.compute_scale
        gathered += block_gradient * (1 + model.compute_scale)  # whole, and again in the reduction's buffer

    loss = 0.0
    if model.fuses_head:
        loss = logits_bytes
        if model.compute_scale < 1:
            loss += (model.head.weights + model.head.gradients) / layout.tensor * model.compute_scale

    # Unless it is the step's first, the head's new gradient lies beside those of earlier microbatches.
    earlier = gradients if run.microbatches > 1 or layout.replicate > 1 else 0.0
    at_start = {
        "weights": weights,
        "gradients": earlier + head_gradient,
        "optimizer": optimizer,
        "activations": _activations(model, run, with_copies=not is_sharded),
        "loss": loss,
        "gathered weights": gathered,
    }
    # The embeddings' gradients come last. They are whole until they are reduced, through a buffer.
    unreduced = _held_outside_blocks(model, layout, "gradients")
    late = 2 * unreduced if is_sharded else head_gradient if run.microbatches > 1 else 0.0
    at_end = {**at_start, "gradients": gradients + late, "activations": 0.0, "loss": 0.0}
    return max(at_start, at_end, key=lambda parts: sum(parts.values()))


def saved_bytes(model: Footprint, layout: Layout) -> float:
    """One device's share of a checkpoint."""
    held = _held(model, layout, "weights") + _held(model, layout, "optimizer")
    return held / (layout.data_size * layout.context)


def _held(model: Footprint, layout: Layout, part: str) -> float:
    """What the fullest pipeline stage has on each tensor-parallel device, before data-parallel sharding."""
    block_count = sum(stack.depth for stack in model.stacks) or 1
    share = math.ceil(block_count / layout.pipeline) / block_count
    return getattr(model.blocks, part) * share / layout.tensor + _held_outside_blocks(model, layout, part)


def _held_outside_blocks(model: Footprint, layout: Layout, part: str) -> float:
    rest, head = getattr(model.rest, part), getattr(model.head, part)
    return (rest if layout.pipeline == 1 else max(head, rest - head)) / layout.tensor


def _kept_selectively(model: Footprint, stack: Stack, layout: Layout) -> float:
    """A row's input, products and attention output, taken to be as wide as the input."""
    split = stack.products_per_row + stack.input_per_row * model.compute_scale
    # A tensor rank has whole partial sums of the two row-wise layers, and their totals.
    sums = 4 * stack.input_per_row * model.compute_scale * (layout.tensor > 1)
    return stack.input_per_row + split / layout.tensor + sums


def _activations(model: Footprint, run: MemorySettings, with_copies: bool) -> float:
    layout = run.layout
    in_blocks, largest_block, redone = 0.0, 0.0, 0.0
    rows = run.rows / layout.context
    input_rows = rows / layout.tensor if model.splits_norms else rows
    for stack in model.stacks:
        block = model.saved_by_block(stack, run.rows, layout, with_copies)
        recomputed = math.ceil(stack.depth / run.recompute_every) if run.recompute_every else 0
        kept = _kept_selectively(model, stack, layout) * rows if run.selective else block
        in_blocks += (stack.depth - recomputed) * kept + recomputed * stack.input_per_row * input_rows
        largest_block = max(largest_block, block)
        redone = max(redone, block if recomputed or run.selective else 0.0)
    in_flight = 1
    if layout.pipeline > 1:
        in_flight = (
            run.microbatches if run.pipeline_schedule == "gpipe" else min(run.microbatches, layout.pipeline)
        )
    outside = model.saved_outside_blocks.size(rows, layout.tensor, with_copies)
    # The backward pass works on gradients about half the size of what a block kept. Without the fused loss,
    # it has two more tensors the size of the logits.
    working = (
        largest_block / 2 if model.fuses_head else 2 * 4 * run.rows * model.labels_per_row * model.vocabulary
    )
    return in_flight * in_blocks / layout.pipeline + outside + redone + working
