"""Connect a built model to the backend that its config names."""

from typing import Any

from transformers.models.t5.modeling_t5 import T5Stack

from foundry_ext.attention.decoder import BLOCKWISE, adapt_decoder, backbone_of, is_adapted, takes_row_mask
from foundry_ext.attention.select import attention_softcap, get_attn_implementation
from foundry_ext.attention.t5 import adapt_t5


def adapt_attention(hf_model: Any) -> None:
    """Change the model in place, on any device including meta. Parameters and their names stay as they are.

    Eager attention and FlashAttention-2 remain HF's own code. Calling this again does nothing.
    """
    chosen = get_attn_implementation(hf_model.config)
    if chosen == BLOCKWISE:
        for module in hf_model.modules():
            if isinstance(module, T5Stack) and "_update_causal_mask" not in vars(module):
                adapt_t5(module)

    backbone = backbone_of(hf_model)
    # Asking for SDPA on a soft-capped model means HF's SDPA, without the cap; our kernels would keep it.
    exact_sdpa = chosen == "sdpa" and attention_softcap(hf_model.config) is None
    wanted = exact_sdpa or chosen in (BLOCKWISE, "flex_attention")
    if wanted and takes_row_mask(type(backbone)) and not is_adapted(backbone):
        adapt_decoder(backbone)
