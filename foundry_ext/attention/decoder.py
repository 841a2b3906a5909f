"""Run Hugging Face decoders (Llama, Gemma, Qwen2, ...) without their [batch, 1, length, length] mask.

In its place the layers get a *row mask*: [batch, 1 or 2, 1, 1, length], holding 1 for each real token and,
for packed rows, 1 where a document starts. It has to travel as `attention_mask`, since Gemma 1 hands no extra
arguments to its layers. Its shape lets it through the window arithmetic of Gemma 2 and 3 unchanged, zeros and
ones survive casts to bfloat16, and five dimensions can't be mistaken for one of HF's own masks.
"""

import copy
import inspect
import logging
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from foundry_ext.attention import attend
from foundry_ext.attention.flex import flex_attention_forward
from foundry_ext.ops.attention.pattern import Pattern

BLOCKWISE = "blockwise"
_ROW_MASK_BACKENDS = ("sdpa", BLOCKWISE)
_MASK_ARGUMENTS = ["attention_mask", "input_tensor", "cache_position", "past_key_values", "output_attentions"]


class AdaptedSdpa(str):
    """The backend name "sdpa" on a model that trains with our kernels and generates with SDPA.

    The type carries that fact, because an attribute on the config would be saved in config.json.
    """


def backbone_of(hf_model: Any) -> Any:
    """The decoder without its head. Gemma 3 has the wrong `base_model_prefix`, so `base_model` misses it."""
    backbone = hf_model.base_model
    return hf_model.get_decoder() if backbone is hf_model and hasattr(hf_model, "get_decoder") else backbone


def takes_row_mask(model_class: type) -> bool:
    """Whether this backbone class gets all its masking from one method and attends through HF's registry."""
    build_mask = getattr(model_class, "_update_causal_mask", None)
    if build_mask is None or not getattr(model_class, "_supports_attention_backend", False):
        return False
    return list(inspect.signature(build_mask).parameters)[1:] == _MASK_ARGUMENTS


def window_of_every_layer(backbone: nn.Module) -> int | None:
    """The window that HF's eager code builds into the shared mask (Mistral, Qwen2); Gemma's is per layer."""
    build_mask = getattr(backbone, "_prepare_4d_causal_attention_mask_with_cache_position", None)
    if build_mask is None or "config" not in inspect.signature(build_mask).parameters:
        return None
    return getattr(backbone.config, "sliding_window", None)


def adapt_decoder(backbone: Any) -> None:
    # HF's layers look their attention function up by the name in their config. They get a copy that names
    # ours, so the model's own config still reports, and builds generation masks for, the chosen backend.
    layer_config = copy.copy(backbone.config)
    layer_config._attn_implementation = BLOCKWISE
    layer_config._chosen_attention = chosen = backbone.config._attn_implementation
    layer_config._shared_window = window_of_every_layer(backbone)
    for module in backbone.modules():
        if module is not backbone and hasattr(module, "config"):
            module.config = layer_config
    if chosen == "sdpa":
        backbone.config._attn_implementation = AdaptedSdpa(chosen)
    backbone._update_causal_mask = partial(_layer_mask, backbone)
    logging.getLogger(type(backbone).__module__).addFilter(_is_not_advice_to_use_eager)


def _is_not_advice_to_use_eager(record: logging.LogRecord) -> bool:
    """Gemma 2 and 3 advise against every other backend because SDPA drops the soft-cap. Ours keeps it."""
    return "strongly recommended to train" not in record.getMessage()


def is_adapted(backbone: nn.Module) -> bool:
    return getattr(getattr(backbone, "_update_causal_mask", None), "func", None) is _layer_mask


def row_mask(real: Tensor, starts: Tensor | None = None) -> Tensor:
    channels = [real] if starts is None else [real, starts]
    return torch.stack([channel.to(torch.float32) for channel in channels], dim=1)[:, :, None, None]


def document_numbers(starts: Tensor) -> Tensor:
    return starts.int().cumsum(-1, dtype=torch.int32)  # XLA's running sum of booleans stops at one


def _is_row_mask(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 5


def _layer_mask(
    backbone: Any,
    attention_mask: Any,
    input_tensor: Tensor,
    cache_position: Tensor,
    past_key_values: Any,
    output_attentions: bool = False,
) -> Any:
    """Stands in for HF's `_update_causal_mask`, which is quadratic and reads the mask on the host."""
    if _is_row_mask(attention_mask):
        return attention_mask
    if (
        past_key_values is None
        and not output_attentions
        and backbone.config._attn_implementation in _ROW_MASK_BACKENDS
    ):
        if attention_mask is None:
            return None
        if attention_mask.shape == input_tensor.shape[:2]:
            return row_mask(attention_mask != 0)
    return type(backbone)._update_causal_mask(
        backbone, attention_mask, input_tensor, cache_position, past_key_values, output_attentions
    )


def blockwise_attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The function in HF's attention registry. It also serves models that were never adapted."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if _is_row_mask(attention_mask) or (attention_mask is None and query.shape[2] == key.shape[2]):
        window = getattr(module.config, "_shared_window", None) or sliding_window
        key_mask = documents = None
        if attention_mask is not None:
            flags = attention_mask[:, :, 0, 0] > 0
            key_mask = flags[:, 0]
            documents = document_numbers(flags[:, 1]) if flags.shape[1] > 1 else None
        pattern = Pattern(scale, True, window, softcap, dropout, key_mask=key_mask, documents=documents)
        return attend(query, key, value, pattern), None

    # HF made the mask: for generation with a cache, for `output_attentions`, or from a caller's 4-D mask.
    chosen = getattr(module.config, "_chosen_attention", BLOCKWISE)
    wants_weights = kwargs.get("output_attentions", False) or kwargs.get("head_mask") is not None
    if wants_weights or (softcap is not None and chosen == BLOCKWISE):
        function = sys.modules[type(module).__module__].eager_attention_forward
    elif chosen == "flex_attention":
        function = flex_attention_forward
    else:
        function = ALL_ATTENTION_FUNCTIONS["sdpa" if chosen == BLOCKWISE else chosen]
    return function(
        module, query, key, value, attention_mask, dropout=dropout, scaling=scale, softcap=softcap, **kwargs
    )


AttentionInterface.register(BLOCKWISE, blockwise_attention_forward)
