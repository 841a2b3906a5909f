"""Makes a T5Gemma of a Gemma 2, and a T5Gemma 2 of a Gemma 3 (arXiv 2504.06225 and 2512.14856).

Both stacks start as the decoder. T5Gemma's cross-attention starts as self-attention; T5Gemma 2 has none.
"""

import dataclasses
import re

from transformers import PreTrainedConfig, T5Gemma2DecoderConfig, T5GemmaModuleConfig

from foundry_ext.config.flavors import t5gemma_fields
from foundry_ext.errors import ConfigError
from foundry_ext.models.configs import read_config

_TARGETS = {"gemma2": ("t5gemma", T5GemmaModuleConfig), "gemma3_text": ("t5gemma2", T5Gemma2DecoderConfig)}
# In order, what turns the name of an encoder-decoder's tensor into its source's.
_RENAMINGS = {
    r"^model\.(encoder\.text_model|encoder|decoder)\.": "model.",
    r"^lm_head\.out_proj\.": "lm_head.",
    r"\.pre_(self|cross)_attn_layernorm\.": ".input_layernorm.",
    r"\.post_(self|cross)_attn_layernorm\.": ".post_attention_layernorm.",
    r"\.cross_attn\.": ".self_attn.",
}


def adapted_config(source: PreTrainedConfig) -> PreTrainedConfig:
    """The config of the encoder-decoder that has this decoder's blocks in both stacks."""
    if source.model_type not in _TARGETS:
        raise ConfigError(
            f"model.adapt_from takes a Gemma 2 or a Gemma 3, and this is a '{source.model_type}' model. "
            "transformers has no encoder-decoder with its blocks, so no export could be loaded."
        )
    model_type, stack_class = _TARGETS[source.model_type]
    names = {field.name for field in dataclasses.fields(stack_class)}
    names -= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    stack = {name: value for name, value in source.to_dict().items() if name in names}
    of_whole = {
        name: stack[name] for name in ("tie_word_embeddings", "attention_dropout", "initializer_range")
    }
    return read_config(t5gemma_fields(model_type, stack) | of_whole)


def source_name(name: str) -> str:
    """The name in the decoder-only model of the tensor from which this one starts."""
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
