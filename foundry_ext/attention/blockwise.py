"""Our kernels as a backend in transformers' two registries, one for masks and one for attention.

transformers hands its layers a mask of [batch, 1, queries, keys]. Ours is a `LayerMask`, which says the same
in memory that is linear in the length.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from foundry_ext.attention import attend
from foundry_ext.ops.attention.pattern import Pattern, additive_mask, expand_bias, visible_keys

BLOCKWISE = "blockwise"
_ADAPTED_BACKENDS: set[str] = set()


class LayerMask(NamedTuple):
    """The fields of a `Pattern` that say which keys a query sees."""

    causal: bool
    window: int | None
    key_mask: Tensor | None
    documents: Tensor | None
    query_documents: Tensor | None = None
    lookahead: int | None = None
    shared_from: int | None = None


def row_mask(*channels: Tensor) -> Tensor:
    """What a model takes as `attention_mask` to learn of documents: [batch, channels, 1, 1, length].

    The first channel is 1 for each real token, and the second is 1 where a document starts. Zeros and ones
    survive a cast to bfloat16, and transformers has no mask of five dimensions that this could be taken for.
    """
    return torch.stack([channel.to(torch.float32) for channel in channels], dim=1)[:, :, None, None]


def no_padding(tokens: Tensor) -> Tensor:
    """A row mask of no channels. Given None, transformers would read `position_ids` on the host."""
    return torch.zeros(len(tokens), 0, 1, 1, tokens.shape[1], device=tokens.device)


def is_row_mask(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 5


def document_starts(numbers: Tensor) -> Tensor:
    """True for the first column and wherever a number differs from the one on its left."""
    first = torch.ones_like(numbers[:, :1], dtype=torch.bool)
    return torch.cat([first, numbers[:, 1:] != numbers[:, :-1]], dim=1)


def positions_from(starts: Tensor) -> Tensor:
    """Each token's distance from the latest start. The loop is `cummax` in operations that XLA shards."""
    index = torch.arange(starts.shape[1], device=starts.device)
    latest, reach = index * starts, 1
    while reach < starts.shape[1]:
        latest = torch.maximum(latest, torch.nn.functional.pad(latest[:, :-reach], (reach, 0)))
        reach *= 2
    return index - latest


def document_numbers(starts: Tensor) -> Tensor:
    return starts.int().cumsum(-1, dtype=torch.int32)  # XLA's running sum of booleans stops at one


def read_row_mask(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """A `Pattern`'s key mask and documents, from a row mask or a usual one of two dimensions."""
    if mask is None or not is_row_mask(mask):
        return None if mask is None else mask.bool(), None
    channels = (mask[:, :, 0, 0] > 0).unbind(1)
    return channels[0] if channels else None, document_numbers(channels[1]) if len(channels) > 1 else None


def blockwise_mask(attention_mask: Tensor | None = None, **request: Any) -> LayerMask | Tensor:
    """The function in transformers' mask registry. `request` has the arguments of its `sdpa_mask`."""
    key_mask, documents = read_row_mask(attention_mask)

    # transformers allows a backend to skip the mask only if nothing was laid over the usual pattern.
    causal = bool(request.get("allow_is_causal_skip"))
    two_sided = bool(request.get("allow_is_bidirectional_skip"))
    window = request.get("local_size")
    if causal:
        has_cache = isinstance(request["q_offset"], Tensor) or request["q_offset"] > 0
        # Under context parallelism a rank has only some of the queries, and a row mask for the whole row.
        is_whole = request["q_length"] == request["kv_length"] or is_row_mask(attention_mask)
        is_chunked = window is not None and window != getattr(request["config"], "sliding_window", None)
        if is_whole and not has_cache and not is_chunked:
            return LayerMask(True, window, key_mask, documents)
    elif two_sided and window is None:
        return LayerMask(False, None, key_mask, documents)

    if documents is not None:
        same_document = masking_utils.packed_sequence_mask_function(documents)
        request["mask_function"] = masking_utils.and_masks(request["mask_function"], same_document)
    request["allow_is_bidirectional_skip"] = False
    return masking_utils.eager_mask(attention_mask=key_mask, **request)


def blockwise_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The function in transformers' attention registry.

    T5's `position_bias` is [heads, offsets] or empty if the model is adapted, and else has every score.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    bias = position_bias if position_bias is not None and position_bias.numel() else None
    softcap, wants_weights = options.get("softcap"), options.get("output_attentions")
    queries, keys = range(query.shape[2]), range(key.shape[2])
    if isinstance(attention_mask, LayerMask):
        causal, window, *others = attention_mask
        pattern = Pattern(scale, causal, window, softcap, dropout, bias, *others)  # type: ignore[arg-type]
        if not wants_weights and (bias is None or bias.dim() == 2):
            return attend(query, key, value, pattern), None
        visible = visible_keys(pattern, queries, keys, query.device)
        attention_mask = None if visible is None else additive_mask(visible, query.dtype)

    # What remains has a mask for every score: generation, `output_attentions`, or a caller's own 4-D mask.
    if bias is not None:
        options["position_bias"] = expand_bias(bias, queries, keys, len(queries)) if bias.dim() == 2 else bias
    function = sdpa_attention_forward
    if wants_weights or softcap is not None or bias is not None:
        function = sys.modules[type(module).__module__].eager_attention_forward
    return function(module, query, key, value, attention_mask, dropout=dropout, scaling=scale, **options)


def register_backend(
    name: str, attention: Callable[..., Any], mask: Callable[..., Any] = blockwise_mask
) -> None:
    """Add a backend that takes row masks. With no mask function, transformers would mask nothing."""
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)
    _ADAPTED_BACKENDS.add(name)


def is_adapted(model: Any) -> bool:
    """Whether this transformers model, or part of one, runs a backend that takes row masks."""
    return model.config._attn_implementation in _ADAPTED_BACKENDS


register_backend(BLOCKWISE, blockwise_attention)
