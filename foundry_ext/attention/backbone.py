"""How the tokens of a transformers model meet one another."""

import sys

from torch import nn
from transformers import PreTrainedModel

_MIX_TOKENS = (nn.Conv1d, nn.RNNBase)
# Recurrent families that name no layer types and have no convolution to show for it.
_RECURRENT_TYPES = ("rwkv", "xlstm")


def backbone_of(hf_model: PreTrainedModel) -> PreTrainedModel:
    """The decoder without its head. Some families have a wrong `base_model_prefix`, so `base_model` fails."""
    if hf_model.base_model is not hf_model:
        return hf_model.base_model
    return dict(hf_model.named_children()).get("model") or hf_model.get_decoder()


def is_recurrent(model: PreTrainedModel) -> bool:
    """Whether some layer carries a state from token to token, which no attention mask stops."""
    if model.config.model_type in _RECURRENT_TYPES or "linear_attention" in _layer_types(model):
        return True
    return any(isinstance(module, _MIX_TOKENS) for module in model.modules())


def has_plain_masks(backbone: PreTrainedModel) -> bool:
    """Whether tokens meet only in causal attention, full or in a window, under transformers' usual masks."""
    return (
        uses(backbone, "create_causal_mask")
        and _layer_types(backbone) <= {"full_attention", "sliding_attention"}
        and not is_recurrent(backbone)
    )


def uses(model: PreTrainedModel, function: str) -> bool:
    """Whether the file that defines this model's `forward` imports that function of transformers."""
    return hasattr(sys.modules[type(model).forward.__module__], function)


def _layer_types(model: PreTrainedModel) -> set[str]:
    return set(getattr(model.config, "layer_types", None) or ())
