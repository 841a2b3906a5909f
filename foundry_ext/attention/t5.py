"""T5, mT5 and umT5 attention that keeps the position bias as one number per head and offset.

HF adds the bias to the mask, [batch, heads, length, length], and hands that from block to block. Adapted
blocks hand on [heads, 2 * length - 1] and get their masks apart, as [batch, 1, 1, keys].
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MT5Config, T5Config, UMT5Config
from transformers.models.mt5.modeling_mt5 import MT5Attention, MT5Stack
from transformers.models.t5.modeling_t5 import T5Attention, T5Stack
from transformers.models.umt5.modeling_umt5 import UMT5Attention, UMT5Stack

from foundry_ext.attention import attend
from foundry_ext.ops.attention.pattern import Pattern, additive_mask, masked_score


class _BlockwiseLayer(T5Attention):
    """Leaves generation with a cache, `output_attentions` and head masks to HF's code."""

    def bias_by_offset(self, length: int, device: torch.device) -> Tensor:
        # Bucket edges come from a rounded logarithm. The CPU's gives the same buckets on every device.
        buckets = self.buckets(torch.arange(1 - length, length, device="cpu"))
        return self.relative_attention_bias(buckets.to(device, non_blocking=True)).t().contiguous()

    def buckets(self, offsets: Tensor) -> Tensor:
        return self._relative_position_bucket(
            offsets,
            bidirectional=not self.is_decoder,
            num_buckets=self.relative_attention_num_buckets,
            max_distance=self.relative_attention_max_distance,
        )

    def runs_blockwise(
        self, mask: Tensor | None, past_key_value: Any, layer_head_mask: Any, output_attentions: Any
    ) -> bool:
        unusual = past_key_value is not None or layer_head_mask is not None or output_attentions
        return not (unusual or self.pruned_heads) and (mask is None or _masks_keys_only(mask))

    def attend_blockwise(
        self, hidden_states: Tensor, encoded: Tensor | None, mask: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        source = hidden_states if encoded is None else encoded
        # The head count comes from the projections: under tensor parallelism they give this rank's heads.
        query, key, value = (
            states.unflatten(-1, (-1, self.key_value_proj_dim)).transpose(1, 2)
            for states in (self.q(hidden_states), self.k(source), self.v(source))
        )
        pattern = Pattern(
            scale=1.0,
            causal=self.is_decoder and encoded is None,
            dropout=self.dropout if self.training else 0.0,
            bias=bias,
            key_mask=None if mask is None else mask[:, 0, 0] == 0,
        )
        return self.o(attend(query, key, value, pattern).flatten(2))


class BlockwiseT5Attention(_BlockwiseLayer):
    """A stack's first layer computes the bias, and the others are handed it."""

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        past_key_value: Any = None,
        layer_head_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        is_self_attention = key_value_states is None
        causal = self.is_decoder and is_self_attention
        if not self.runs_blockwise(mask, past_key_value, layer_head_mask, options.get("output_attentions")):
            if causal and position_bias is None and past_key_value is None:
                mask = _with_causality(mask, hidden_states)
            return super().forward(
                hidden_states,
                mask,
                key_value_states,
                position_bias,
                past_key_value,
                layer_head_mask,
                **options,
            )

        if is_self_attention and position_bias is None:
            if not self.has_relative_attention_bias:
                raise ValueError(
                    f"T5 block {self.layer_idx} got no position bias. Only a stack's first block can compute "
                    "it: pass that block's second output as `position_bias`."
                )
            position_bias = self.bias_by_offset(hidden_states.shape[1], hidden_states.device)
        output = self.attend_blockwise(hidden_states, key_value_states, mask, position_bias)
        return output, None, position_bias


class BlockwiseMT5Attention(BlockwiseT5Attention, MT5Attention):
    """transformers' mT5 layer is a copy of T5's."""


class BlockwiseUMT5Attention(UMT5Attention, _BlockwiseLayer):
    """Every self-attention layer has a bias of its own."""

    wants_weights = False  # HF doesn't pass `output_attentions` this far, so a hook on the block sets it

    def buckets(self, offsets: Tensor) -> Tensor:
        return self._relative_position_bucket(offsets)

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        past_key_value: Any = None,
        attention_mask: Tensor | None = None,
        layer_head_mask: Tensor | None = None,
        cache_position: Tensor | None = None,
    ) -> tuple[Any, ...]:
        encoded, mask = encoder_hidden_states, attention_mask
        if not self.runs_blockwise(mask, past_key_value, layer_head_mask, self.wants_weights):
            if self.is_decoder and encoded is None and past_key_value is None:
                mask = _with_causality(mask, hidden_states)
            return super().forward(
                hidden_states, encoded, past_key_value, mask, layer_head_mask, cache_position
            )
        bias = self.bias_by_offset(hidden_states.shape[1], hidden_states.device) if encoded is None else None
        return self.attend_blockwise(hidden_states, encoded, mask, bias), None, None


T5_CONFIGS = (T5Config, MT5Config, UMT5Config)
T5_STACKS = (T5Stack, MT5Stack, UMT5Stack)
_ADAPTED_LAYERS = {
    T5Attention: BlockwiseT5Attention,
    MT5Attention: BlockwiseMT5Attention,
    UMT5Attention: BlockwiseUMT5Attention,
}


def adapt_t5(stack: T5Stack) -> None:
    for module in stack.modules():
        if type(module) in _ADAPTED_LAYERS:
            module.__class__ = _ADAPTED_LAYERS[type(module)]
    for block in stack.block:
        attention = block.layer[0].SelfAttention
        if isinstance(attention, BlockwiseUMT5Attention):
            block.register_forward_pre_hook(_pass_on_output_attentions, with_kwargs=True)
        elif isinstance(attention, BlockwiseT5Attention) and attention.has_relative_attention_bias:
            block.register_forward_pre_hook(_supply_position_bias, with_kwargs=True)
    stack._update_causal_mask = partial(_decoder_mask, stack)


def _pass_on_output_attentions(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    wanted = bool(kwargs.get("output_attentions"))
    if block.layer[0].SelfAttention.wants_weights != wanted:
        for module in block.modules():
            if isinstance(module, BlockwiseUMT5Attention):
                module.wants_weights = wanted


def _supply_position_bias(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute the bias ahead of the first block's forward, so that one compiled graph serves every block."""
    attention = block.layer[0].SelfAttention
    if len(args) != 1 or kwargs.get("position_bias") is not None:
        return None
    options = ("attention_mask", "past_key_value", "layer_head_mask", "output_attentions")
    if not attention.runs_blockwise(*(kwargs.get(option) for option in options)):
        return None
    return args, {**kwargs, "position_bias": attention.bias_by_offset(args[0].shape[1], args[0].device)}


def _decoder_mask(
    stack: T5Stack,
    attention_mask: Tensor | None,
    input_tensor: Tensor,
    cache_position: Tensor,
    past_key_values: Any,
    output_attentions: bool = False,
) -> Tensor | None:
    """Stands in for HF's `_update_causal_mask`: padding only, as adapted layers are causal by themselves."""
    if past_key_values is None and not output_attentions:
        if attention_mask is None:
            return None
        if attention_mask.dim() == 2:
            return additive_mask(attention_mask[:, None, None] != 0, input_tensor.dtype)
    return type(stack)._update_causal_mask(
        stack, attention_mask, input_tensor, cache_position, past_key_values, output_attentions
    )


def _masks_keys_only(mask: Tensor) -> bool:
    return mask.shape[1] == 1 and mask.shape[2] == 1


def _with_causality(mask: Tensor | None, hidden_states: Tensor) -> Tensor:
    """Turn what `_decoder_mask` gave into the full mask that HF's layer needs."""
    if mask is not None and not _masks_keys_only(mask):
        return mask
    length = hidden_states.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=hidden_states.device).triu(1)
    if mask is None:
        return additive_mask(~future, hidden_states.dtype)
    return torch.where(future, masked_score(mask.dtype), mask)
