"""Give the stacks of T5Gemma and T5Gemma 2 masks that are linear in the length.

transformers makes a value for every score for the encoder's window, and for T5Gemma 2's decoder, in which one
softmax covers its own keys and the encoder's. Each stack also takes masks that are made already.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel, T5Gemma2Config, T5GemmaConfig

from foundry_ext.attention.blockwise import (
    LayerMask,
    document_starts,
    is_adapted,
    positions_from,
    read_row_mask,
)

T5GEMMA_CONFIGS = (T5GemmaConfig, T5Gemma2Config)
_FULL, _SLIDING = "full_attention", "sliding_attention"
Call = tuple[tuple[Any, ...], dict[str, Any]]


def text_encoder(model: PreTrainedModel) -> nn.Module:
    """T5Gemma 2's encoder holds it beside a vision tower."""
    encoder = model.get_encoder()
    return dict(encoder.named_children()).get("text_model", encoder)


def adapt_masks(model: PreTrainedModel) -> None:
    for stack, hook in ((text_encoder(model), _mask_encoder), (model.get_decoder(), _mask_decoder)):
        if hook not in stack._forward_pre_hooks.values():
            stack.register_forward_pre_hook(hook, with_kwargs=True)


def _mask_encoder(stack: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if args or not is_adapted(stack) or not _is_by_row(kwargs.get("attention_mask")):
        return None
    full, kwargs = _own_mask(stack, kwargs, causal=False)
    size = stack.config.sliding_window
    if size is None:
        sliding = full
    elif _is_first_generation(stack):
        sliding = full._replace(window=size + 1, lookahead=size)
    else:
        sliding = full._replace(window=(size + 1) // 2, lookahead=size // 2)
    return args, {**kwargs, "attention_mask": {_FULL: full, _SLIDING: sliding}}


def _mask_decoder(stack: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    given = (kwargs.get("attention_mask"), kwargs.get("encoder_attention_mask"))
    has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    may_make_cache = not stack.training and kwargs.get("use_cache") is not False
    if args or has_cache or may_make_cache or not is_adapted(stack) or not all(map(_is_by_row, given)):
        return None
    full, kwargs = _own_mask(stack, kwargs, causal=True)
    own: dict[str, Any] = {_FULL: full, _SLIDING: full._replace(window=stack.config.sliding_window)}
    cross: Any = LayerMask(False, None, *read_row_mask(given[1]), query_documents=full.documents)
    if not _is_first_generation(stack):
        tokens = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
        own = {kind: _Joinable(mask, tokens.shape[1]) for kind, mask in own.items()}
        cross = _Joinable(cross, kwargs["encoder_hidden_states"].shape[1])
    return args, {**kwargs, "attention_mask": own, "encoder_attention_mask": {_FULL: cross}}


def _own_mask(
    stack: PreTrainedModel, kwargs: dict[str, Any], causal: bool
) -> tuple[LayerMask, dict[str, Any]]:
    """The mask of the layers without a window, and the arguments with each packed example's positions."""
    key_mask, documents = read_row_mask(kwargs.get("attention_mask"))
    if key_mask is None and _is_first_generation(stack) and kwargs.get("input_ids") is not None:
        key_mask = kwargs["input_ids"] != stack.config.pad_token_id  # as transformers does for this one
    if documents is not None and kwargs.get("position_ids") is None:
        kwargs = {**kwargs, "position_ids": positions_from(document_starts(documents))}
    return LayerMask(causal, None, key_mask, documents), kwargs


@dataclass(frozen=True)
class _Joinable:
    """One of the two masks, the decoder's own and the encoder's, that T5Gemma 2 joins with `torch.cat`."""

    mask: LayerMask
    keys: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> LayerMask:
        if function is not torch.cat:
            return NotImplemented
        own, encoded = args[0]
        first, second, key_mask, documents = own.mask, encoded.mask, None, None
        if first.key_mask is not None and second.key_mask is not None:
            key_mask = torch.cat([first.key_mask, second.key_mask], dim=1)
        elif first.key_mask is not None:
            key_mask = functional.pad(first.key_mask, (0, encoded.keys), value=True)
        elif second.key_mask is not None:
            key_mask = functional.pad(second.key_mask, (own.keys, 0), value=True)
        if first.documents is not None:
            documents = torch.cat([first.documents, second.documents], dim=1)
        return LayerMask(True, first.window, key_mask, documents, first.documents, shared_from=own.keys)


def _is_first_generation(stack: PreTrainedModel) -> bool:
    return stack.config.model_type == "t5_gemma_module"


def _is_by_row(mask: object) -> bool:
    """False for a caller's own mask for every score, which stays as it is."""
    return mask is None or (isinstance(mask, Tensor) and mask.dim() != 4)
