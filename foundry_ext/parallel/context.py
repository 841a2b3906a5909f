"""Context parallelism: each rank holds some of a row's tokens, and in attention some of its heads.

Around attention the ranks trade tokens for heads, as in DeepSpeed-Ulysses. So the kernels, masks, windows
and soft-caps are those of one device, and the ranks' work is equal wherever documents begin.

Every rank ends with the whole loss, and the ranks' gradients add up to `context` times its gradient. A loss
term of a subclass that each rank computes in full then has the same weight as the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.attention.blockwise import BLOCKWISE, blockwise_attention, is_adapted, register_backend
from foundry_ext.attention.select import CONTEXT_PARALLEL, set_backend, training_backend
from foundry_ext.config.layout import heads_per_context_rank
from foundry_ext.models.description import Batch
from foundry_ext.models.head import TokenShare
from foundry_ext.models.structure import find_block_lists
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.ops.attention.pattern import repeat_heads
from foundry_ext.ops.loss.fused import HeadLoss
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel import collectives
from foundry_ext.parallel.sequence import SequenceSplit, runs_transformers_code

_MIX_TOKENS = (nn.Conv1d, nn.RNNBase, nn.MultiheadAttention)


def context_obstacle(model: nn.Module) -> str | None:
    """Why the whole model's rows can't be split between ranks, or None if they can."""
    if not isinstance(model, HuggingFaceModelWithZLoss) or not model.fuses_head:
        return "it needs one of our wrappers with a plain linear head"
    if model.config.is_encoder_decoder:
        return "it is built for decoder-only models"
    backbone = backbone_of(model.hf_model)
    if not is_adapted(backbone) or training_backend(model.config) != BLOCKWISE:
        backend = training_backend(model.config)
        return f"it needs the blockwise attention of model.flash_attn: auto, and this model runs {backend}"
    for block in (block for blocks in find_block_lists(backbone) for block in blocks):
        layers = _attention_layers(block)
        foreign = [part for part in (backbone, block, *layers) if not runs_transformers_code(part)]
        foreign += [part for part in block.modules() if isinstance(part, _MIX_TOKENS)]
        if foreign or not layers:
            name = type(foreign[0] if foreign else block).__name__
            return f"{name} may mix tokens, which only transformers' own attention layers can do across ranks"
    return None


def _attention_layers(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if hasattr(part, "is_causal") and hasattr(part, "config")]


def split_context(model: Any, split: SequenceSplit, group: ProcessGroup) -> None:
    backbone = backbone_of(model.hf_model)
    set_backend(backbone, CONTEXT_PARALLEL)
    for layer in _attention_layers(backbone):
        layer.sequence_split = split
    for module in backbone.modules():
        kind = getattr(module, "rope_type", "")
        if "dynamic" in kind or kind == "longrope":
            module.forward = partial(_rotary_of_whole_rows, module.forward, split, group)
    model.token_share = _ContextShare(split, group)


def _rotary_of_whole_rows(
    forward: Callable[..., tuple[Tensor, ...]],
    split: SequenceSplit,
    group: ProcessGroup,
    x: Tensor,
    position_ids: Tensor,
) -> tuple[Tensor, ...]:
    """These kinds of RoPE choose their frequencies by the largest position, which the last rank holds."""
    if not split.is_active:
        return forward(x, position_ids)
    angles = forward(x, collectives.gather(position_ids, group))
    return tuple(collectives.own_columns(part, group) for part in angles)


def _attend_across_ranks(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, own tokens, width], and gives [batch, own tokens, heads, width]."""
    attend, split = blockwise_attention, module.sequence_split
    if not split.is_active:
        return attend(module, query, key, value, attention_mask, **options)
    heads, ranks = query.shape[1], split.context.size()
    own, own_keys = heads_per_context_rank(heads, key.shape[1], ranks)
    key, value = (repeat_heads(tensor, heads * own_keys // own) for tensor in (key, value))

    # One message carries all three: [rank, tokens, batch, that rank's heads, width].
    parts = [
        _by_rank(collectives.to_compute_type(tensor), count, ranks)
        for tensor, count in ((query, own), (key, own_keys), (value, own_keys))
    ]
    received = collectives.all_to_all(torch.cat(parts, dim=3), split.context)
    query, key, value = received.flatten(0, 1).permute(1, 2, 0, 3).split([own, own_keys, own_keys], dim=1)
    output, _ = attend(module, query, key, value, attention_mask, **options)

    returned = collectives.all_to_all(output.unflatten(1, (ranks, -1)).transpose(0, 1), split.context)
    return returned.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :heads], None


def _by_rank(tensor: Tensor, heads: int, ranks: int) -> Tensor:
    """Where the heads don't go round, the last ranks get heads of zeros."""
    if missing := heads * ranks - tensor.shape[1]:
        tensor = functional.pad(tensor, (0, 0, 0, 0, 0, missing))
    return tensor.unflatten(1, (ranks, heads)).permute(1, 3, 0, 2, 4)


register_backend(CONTEXT_PARALLEL, _attend_across_ranks)


class _ContextShare(TokenShare):
    """Has the head score only this rank's tokens."""

    def __init__(self, split: SequenceSplit, group: ProcessGroup) -> None:
        self._split, self._group = split, group

    def hidden_states(self, compute: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        if getattr(compute, "__func__", None) is not HuggingFaceModelWithZLoss.hidden_states:
            return self._split.own_part(compute(batch))  # A subclass's own method may need whole rows.
        self._split.leaves_context_split = True
        try:
            return compute(batch)
        finally:
            self._split.leaves_context_split = False

    def targets(self, targets: Tensor) -> Tensor:
        return self._split.own_part(targets, IGNORE_INDEX)

    def add_up(self, sums: HeadLoss) -> HeadLoss:
        # Each term keeps a gradient of its own, since the fused loss is fastest when only `total` has one.
        totals = collectives.all_reduce(torch.stack(sums).detach(), self._group)
        pairs = zip(totals, sums, strict=True)
        return HeadLoss(*(total + (own - own.detach()) * self._group.size() for total, own in pairs))

    def joiner(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        return partial(self._split.whole_rows, length=batch["input_ids"].shape[1])
