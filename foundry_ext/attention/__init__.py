"""Choose an attention backend and adapt Hugging Face layers to it. Adapted layers all call `attend`."""

from torch import Tensor

from foundry_ext.ops.attention.dispatch import attention
from foundry_ext.ops.attention.pattern import Pattern
from foundry_ext.ops.observers import observers


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """Takes [batch, heads, length, width] and gives [batch, length, heads, width], as HF's layers expect."""
    for observer in observers:
        observer.see_attention(query, key, pattern)
    if query.device.type == "xla":
        from foundry_ext.attention.xla import xla_attention  # torch_xla is an extra

        return xla_attention(query, key, value, pattern).transpose(1, 2)
    return attention(query, key, value, pattern).transpose(1, 2)
