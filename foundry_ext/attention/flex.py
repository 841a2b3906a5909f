"""What transformers' FlexAttention path needs to train on a GPU."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from foundry_ext.attention.blockwise import LayerMask, blockwise_attention, blockwise_mask, register_backend
from foundry_ext.ops.attention.dispatch import autocast_states
from foundry_ext.ops.attention.flash import shared_memory

ADAPTED_FLEX = "adapted_flex_attention"
_MOST_SHAPES = 2**16


def _flex_mask(attention_mask: Tensor | None = None, **request: Any) -> Any:
    """Packed rows take our kernels, which need no new block mask for each batch."""
    if attention_mask is not None and attention_mask.dim() > 2:
        if attention_mask.shape[1] > 0:
            return blockwise_mask(attention_mask, **request)
        attention_mask = None
    return masking_utils.flex_attention_mask(attention_mask=attention_mask, **request)


def flex_attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(mask, LayerMask):
        return blockwise_attention(module, query, key, value, mask, **options)
    query, key, value = autocast_states(query, key, value)
    if query.is_cuda and query.shape[3] > 128:
        options.setdefault("kernel_options", _wide_head_tiles(query.device, query.element_size()))
    function = ALL_ATTENTION_FUNCTIONS["flex_attention"]
    if torch.compiler.is_compiling():
        return function(module, query, key, value, mask, **options)
    # After eight shapes Dynamo would stop compiling it, and uncompiled it builds all the scores.
    with torch._dynamo.config.patch(recompile_limit=_MOST_SHAPES, accumulated_recompile_limit=_MOST_SHAPES):
        return function(module, query, key, value, mask, **options)


@torch.compiler.assume_constant_result
def _wide_head_tiles(device: torch.device, itemsize: int) -> dict[str, int]:
    """torch's own exceed the shared memory of cards before the H100, and there they spill registers."""
    tile = 64 // itemsize
    backward = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), tile)
    tiles = backward | {"bwd_num_stages": 1, "bwd_num_warps": 8}
    if shared_memory(device) < 227:
        tiles |= {"fwd_BLOCK_M": tile, "fwd_BLOCK_N": tile, "fwd_num_stages": 1}
    return tiles


register_backend(ADAPTED_FLEX, flex_attention_forward, _flex_mask)
