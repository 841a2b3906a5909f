"""Keep the position bias of T5, mT5 and umT5 as one number for each head and offset.

transformers computes it as [1, heads, queries, keys], and gives cross-attention as many zeros.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MT5Config, T5Config, UMT5Config
from transformers.models.mt5.modeling_mt5 import MT5Block
from transformers.models.t5.modeling_t5 import T5Block
from transformers.models.umt5.modeling_umt5 import UMT5Attention, UMT5Block

from foundry_ext.attention.blockwise import LayerMask

T5_CONFIGS = (T5Config, MT5Config, UMT5Config)


def adapt_position_bias(model: nn.Module) -> None:
    for module in model.modules():
        if (
            isinstance(module, T5Block | MT5Block)
            and _supply_biases not in module._forward_pre_hooks.values()
        ):
            module.register_forward_pre_hook(_supply_biases)
        elif isinstance(module, UMT5Block) and _mask_umt5 not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_mask_umt5, with_kwargs=True)
        elif isinstance(module, UMT5Attention):
            module.compute_bias = partial(_umt5_bias, module)
            module.has_relative_attention_bias = True  # so that cross-attention asks, and makes no zeros


def bias_by_offset(layer: Any, length: int, device: torch.device) -> Tensor:
    """[heads, 2 * length - 1], as a `Pattern` takes it."""
    # Bucket edges come from a rounded logarithm. The CPU's gives the same buckets on every device.
    offsets = torch.arange(1 - length, length, device="cpu")
    if isinstance(layer, UMT5Attention):
        buckets = layer._relative_position_bucket(offsets)
    else:
        sizes = layer.relative_attention_num_buckets, layer.relative_attention_max_distance
        buckets = layer._relative_position_bucket(offsets, not layer.is_decoder, *sizes)
    return layer.relative_attention_bias(buckets.to(device, non_blocking=True)).t().contiguous()


def _supply_biases(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Blocks hand the biases on. Making them before the first one lets all share one compiled graph."""
    hidden, mask, bias, encoded, encoder_mask, cross_bias = args
    attention = block.layer[0].SelfAttention
    if bias is None and isinstance(mask, LayerMask) and attention.has_relative_attention_bias:
        bias = bias_by_offset(attention, hidden.shape[1], hidden.device)
    if cross_bias is None and isinstance(encoder_mask, LayerMask):
        cross_bias = hidden.new_zeros(0)
    return hidden, mask, bias, encoded, _for_queries(encoder_mask, mask), cross_bias


def _mask_umt5(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    encoder_mask = _for_queries(kwargs.get("encoder_attention_mask"), args[1])
    return args, {**kwargs, "encoder_attention_mask": encoder_mask}


def _for_queries(encoder_mask: object, own_mask: object) -> object:
    """Cross-attention's mask is made from the encoder's row alone, and packed rows need the decoder's too."""
    if isinstance(encoder_mask, LayerMask) and isinstance(own_mask, LayerMask):
        return encoder_mask._replace(query_documents=own_mask.documents)
    return encoder_mask


def _umt5_bias(
    layer: Any, queries: int, keys: int, device: torch.device, past_seen_tokens: int | Tensor = 0
) -> Tensor | None:
    """Each of umT5's self-attention layers has a bias of its own."""
    if not hasattr(layer, "relative_attention_bias"):
        return None
    if queries != keys:  # generation with a cache
        return UMT5Attention.compute_bias(layer, queries, keys, device, past_seen_tokens)
    return bias_by_offset(layer, queries, device)
