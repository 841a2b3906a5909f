"""Connect a built model to the backend that its config names."""

from typing import Any

from transformers.models.t5.modeling_t5 import T5Stack

from foundry_ext.attention.decoder import BLOCKWISE, adapt_decoder, backbone_of, is_adapted, takes_row_mask
from foundry_ext.attention.select import FLEX, SDPA, get_attn_implementation
from foundry_ext.attention.t5 import adapt_t5


def adapt_attention(hf_model: Any, flash_attn: str = "auto") -> None:
    """Change the model in place, on any device including meta. Parameters and their names stay as they are.

    `flash_attn` is the user's setting. Eager attention, FlashAttention-2, and SDPA when it was asked for by
    name, remain HF's own code. Calling this again does nothing.
    """
    chosen = get_attn_implementation(hf_model.config)
    if chosen == BLOCKWISE:
        for module in hf_model.modules():
            if isinstance(module, T5Stack) and "_update_causal_mask" not in vars(module):
                adapt_t5(module)

    backbone = backbone_of(hf_model)
    # Under FlexAttention only packed rows, which HF's code can't mask in every family, take our kernels.
    wanted = chosen in (BLOCKWISE, FLEX) or (chosen == SDPA and flash_attn != SDPA)
    if wanted and takes_row_mask(type(backbone)) and not is_adapted(backbone):
        adapt_decoder(backbone)
