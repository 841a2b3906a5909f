"""What Foundry's models, written for transformers 4, need under 5. Importing this module applies it."""

from typing import Any

import composer.models.huggingface
from llmfoundry.models.layers import attention
from llmfoundry.models.mpt import modeling_mpt as mpt
from torch import Tensor, nn
from transformers import GenerationMixin, LlamaConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

_tie_weights = mpt.MPTForCausalLM.tie_weights


def _tie_weights_whatever_is_missing(model: Any, *_: Any, **__: Any) -> None:
    _tie_weights(model)


def _whole_text(
    model: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
) -> dict[str, Any]:
    """transformers no longer carries MPT's kind of cache, so each new token reads the whole text again."""
    mask = None if attention_mask is None else attention_mask.bool()
    return {"input_ids": input_ids, "attention_mask": mask, "use_cache": False}


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: None, unsqueeze_dim: int) -> Any:
    return apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def _is_causal_lm(model: nn.Module) -> bool:
    """Composer's test imports every model, and importing GPT-Neo fetches kernels from the hub."""
    kinds = type(composer.models.huggingface.maybe_get_underlying_model(model)).__mro__
    return any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in kinds)


composer.models.huggingface._is_registered_causal_lm = _is_causal_lm
attention.apply_rotary_pos_emb = _rotate
mpt.PartialLlamaConfig = LlamaConfig  # it refuses the attributes that every config now reads
mpt.MPTConfig.pad_token_id = mpt.MPTConfig.bos_token_id = mpt.MPTConfig.eos_token_id = None
# A tied MPT has no head at all, so there is nothing for transformers to tie.
mpt.MPTForCausalLM._tied_weights_keys = {}
mpt.MPTForCausalLM.all_tied_weights_keys = {}
mpt.MPTForCausalLM.tie_weights = _tie_weights_whatever_is_missing
mpt.MPTForCausalLM.__bases__ += (GenerationMixin,)
mpt.MPTForCausalLM.prepare_inputs_for_generation = _whole_text
mpt.MPTForCausalLM._supports_default_dynamic_cache = classmethod(lambda _: False)
