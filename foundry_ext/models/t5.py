"""What is special about T5."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from foundry_ext.config.flavors import T5_FLAVORS
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import Batch
from foundry_ext.models.flops import FlopRate, attention_flops, linear_flops
from foundry_ext.models.mimetic import mimetic
from foundry_ext.models.weights import InitialWeight
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss


class ComposerHFT5(HuggingFaceModelWithZLoss):
    """T5, T5 v1.1, FLAN-T5, UL2, ByT5, mT5 and umT5."""

    model_types = tested_model_types = ("t5", "mt5", "umt5")
    flavors = T5_FLAVORS
    overflows_in_fp16 = True
    tensor_plan: ClassVar[Mapping[str, str]] = {
        "layer.*Attention.q": "colwise",
        "layer.*Attention.k": "colwise",
        "layer.*Attention.v": "colwise",
        "layer.*Attention.o": "rowwise",
        "layer.*.relative_attention_bias": "colwise",
        "layer.*.DenseReluDense.wi": "colwise",
        "layer.*.DenseReluDense.wi_0": "colwise",
        "layer.*.DenseReluDense.wi_1": "colwise",
        "layer.*.DenseReluDense.wo": "rowwise",
    }

    @classmethod
    def correct_config(cls, config: PreTrainedConfig) -> None:
        if config.model_type == "mt5" and config.tie_word_embeddings:
            raise ConfigError(
                "An mT5 with a tied head scales its output in transformers 4 and not in 5, so no export "
                "would load rightly in both. Set model.config_overrides.tie_word_embeddings: false."
            )

    def hidden_states(self, batch: Batch) -> Tensor:
        inputs, model = self._model_inputs(batch), self.hf_model
        encoded = model.encoder(inputs["input_ids"], inputs["attention_mask"], return_dict=True)
        hidden = model.decoder(
            inputs["decoder_input_ids"],
            inputs["decoder_attention_mask"],
            encoder_hidden_states=encoded.last_hidden_state,
            encoder_attention_mask=inputs["attention_mask"],
            use_cache=False,
            return_dict=True,
        ).last_hidden_state
        is_scaled = vars(self.config).get("scale_decoder_outputs")  # mT5 has no such field of its own
        return hidden * self.config.d_model**-0.5 if is_scaled else hidden

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        config = self.config
        if len(shape) == 1:
            return torch.full(shape, float(config.initializer_factor))
        # Everything else has a variance of 1/d_model. That includes an untied head, as in T5X:
        # transformers gives it a variance of 1, and a first loss near 100.
        inverse_variance = {
            "shared": 1,
            "q": config.d_model * config.d_kv,
            "o": config.num_heads * config.d_kv,
            "wo": config.d_ff,
        }.get(name.split(".")[-2], config.d_model)
        std = config.initializer_factor * inverse_variance**-0.5
        return torch.empty(shape).normal_(std=std, generator=generator)

    def _mimetic(self, usual: InitialWeight) -> InitialWeight:
        return mimetic(usual, self.config, torch.initial_seed())

    def _count_flop_rates(self) -> dict[str, FlopRate]:
        config, model = self.config, self.hf_model
        encoder_attention = attention_flops(config.num_layers, config.num_heads, config.d_kv)
        decoder_attention = attention_flops(config.num_decoder_layers, config.num_heads, config.d_kv)
        cross = linear_flops(model.decoder, lambda name: "EncDecAttention" in name)
        on_encoded = linear_flops(
            model.decoder, lambda name: "EncDecAttention.k" in name or "EncDecAttention.v" in name
        )
        return {
            "encoder": FlopRate(per_input=linear_flops(model.encoder), per_input_pair=encoder_attention),
            "decoder": FlopRate(
                per_target=linear_flops(model.decoder) - cross, per_target_pair=decoder_attention
            ),
            "cross_attention": FlopRate(on_encoded, cross - on_encoded, per_cross_pair=decoder_attention),
            "head": FlopRate(per_target=linear_flops(model.lm_head)),
        }
