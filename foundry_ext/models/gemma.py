"""What is special about Gemma."""

import math
import types
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from foundry_ext.config.flavors import GEMMA_FLAVORS
from foundry_ext.errors import ConfigError
from foundry_ext.models.flops import FlopRate, attention_flops, linear_flops
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss

_GEMMA_4 = "gemma4_text"


class ComposerHFGemma(HuggingFaceModelWithZLoss):
    """Gemma 1, Gemma 2, and the text models of Gemma 3 and Gemma 4."""

    model_types = tested_model_types = ("gemma", "gemma2", "gemma3_text", _GEMMA_4)
    flavors = GEMMA_FLAVORS
    unused_tokens = ("<image_soft_token>",)  # the last of Gemma 3's tokenizer, which the 1B model lacks

    @classmethod
    def correct_config(cls, config: PreTrainedConfig) -> None:
        # Gemma 1's published configs say gelu, though it was trained with the tanh form.
        if config.model_type == "gemma" and config.hidden_act == "gelu":
            config.hidden_act = vars(config).get("hidden_activation") or "gelu_pytorch_tanh"
        if vars(config).get("use_bidirectional_attention") in (True, "all"):
            raise ConfigError(
                "This Gemma's attention isn't causal, so it would see the tokens that it is to predict. "
                "Set model.config_overrides.use_bidirectional_attention: null."
            )

    def _prepare_model(self, model: PreTrainedModel) -> None:
        if model.config.model_type != _GEMMA_4:
            return
        # This shortcut drops the queries that generation doesn't need. It slices masks, as ours can't be.
        model.base_model._maybe_slice_kv_shared_inputs = _keep_all_queries
        for block in model.base_model.layers if model.config.num_kv_shared_layers else ():
            if _hand_in_keys not in block._forward_pre_hooks.values():
                block.forward = types.MethodType(_forward_with_keys, block)
                block.register_forward_pre_hook(_hand_in_keys, with_kwargs=True)
                block.register_forward_hook(_take_out_keys, with_kwargs=True)

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        if len(shape) == 1 and self.config.model_type != _GEMMA_4:  # their norms multiply by 1 + weight
            return torch.zeros(shape)
        return super().initial_weight(name, shape, generator)

    def head_counts(self) -> dict[str, int]:
        counts = super().head_counts()
        if self.config.model_type == _GEMMA_4:  # whose global layers may have fewer
            by_layer = (layer.num_key_value_heads for layer in self.config.per_layer_config)
            counts["num_key_value_heads"] = math.gcd(*by_layer)
        return counts

    def split_refusals(self) -> dict[str, str]:
        settings = vars(self.config)
        if settings.get("num_kv_shared_layers") or settings.get("hidden_size_per_layer_input"):
            return {"pipeline": "its later layers read the embeddings, or the keys of earlier layers"}
        return super().split_refusals()

    def _count_flop_rates(self) -> dict[str, FlopRate]:
        rates = super()._count_flop_rates()
        if self.config.model_type == _GEMMA_4:
            layers, backbone = self.config.per_layer_config, self.hf_model.base_model
            pair = sum(attention_flops(1, layer.num_attention_heads, layer.head_dim) for layer in layers)
            outside = linear_flops(backbone, lambda name: name.startswith("per_layer_model_projection"))
            decoder = rates["decoder"]
            rates["decoder"] = replace(decoder, per_input=decoder.per_input + outside, per_input_pair=pair)
        return rates


def _keep_all_queries(*inputs: object, **options: object) -> tuple[object, ...]:
    return inputs[:4]


# Gemma 4's late layers take earlier layers' keys and values from a mapping that every block may change.
# Recomputation and compilation wrap `forward`, and follow only its arguments and results. So the hooks, which
# stay outside those wrappers, keep the mapping, and the tensors go in and out of `forward` as any others do.


def _hand_in_keys(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    attention = block.self_attn
    given = kwargs["shared_kv_states"][attention.layer_type] if attention.is_kv_shared_layer else ()
    return args, {**kwargs, "given": tuple(given)}


def _forward_with_keys(
    block: Any, *args: Any, given: tuple[Tensor, ...], shared_kv_states: object, **kwargs: Any
) -> tuple[Tensor, ...]:
    own = {block.self_attn.layer_type: given}
    hidden = type(block).forward(block, *args, shared_kv_states=own, **kwargs)
    return (hidden,) if given else (hidden, *own[block.self_attn.layer_type])


def _take_out_keys(block: Any, args: object, kwargs: dict[str, Any], output: tuple[Tensor, ...]) -> Tensor:
    if len(output) > 1:
        kwargs["shared_kv_states"][block.self_attn.layer_type] = output[1:]
    return output[0]
