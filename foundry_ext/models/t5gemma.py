"""What is special about T5Gemma and T5Gemma 2."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2TextScaledWordEmbedding

from foundry_ext.attention.t5gemma import text_encoder
from foundry_ext.config.flavors import T5GEMMA_FLAVORS
from foundry_ext.models.configs import stack_configs
from foundry_ext.models.flops import FlopRate, attention_flops, linear_flops
from foundry_ext.models.structure import VISION_PARTS
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss


class ComposerHFT5Gemma(HuggingFaceModelWithZLoss):
    """T5Gemma and T5Gemma 2, on text alone. `adapt_from` starts one from a Gemma 2 or a Gemma 3."""

    model_types = tested_model_types = ("t5gemma", "t5gemma2")
    flavors = T5GEMMA_FLAVORS
    unused_tokens = ("<image_soft_token>",)  # the last of Gemma 3's tokenizer, which the 1B model lacks
    tensor_plan: ClassVar[Mapping[str, str]] = {
        **HuggingFaceModelWithZLoss.tensor_plan,
        "cross_attn.[qkv]_proj": "colwise",
        "cross_attn.o_proj": "rowwise",
    }

    def _prepare_model(self, model: PreTrainedModel) -> None:
        for name, module in model.named_modules():
            if name.endswith(VISION_PARTS):
                module.requires_grad_(False)
            elif type(module) is T5Gemma2TextScaledWordEmbedding:
                module.__class__ = StaticEmbedding
                if not 0 <= module.eoi_token_index < module.num_embeddings:
                    module.eoi_embedding.requires_grad_(False)

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        # Its norms multiply by 1 + weight.
        return torch.zeros(shape) if len(shape) == 1 else super().initial_weight(name, shape, generator)

    def head_counts(self) -> dict[str, int]:
        return {
            f"{name}.{key}": vars(config)[key]
            for name, config in stack_configs(self.config).items()
            for key in ("num_attention_heads", "num_key_value_heads")
        }

    def split_refusals(self) -> dict[str, str]:
        return {"pipeline": "that isn't built for T5Gemma"}

    def _count_flop_rates(self) -> dict[str, FlopRate]:
        encoder, decoder = text_encoder(self.hf_model), self.hf_model.get_decoder()
        encoder_attention, decoder_attention = (
            attention_flops(config.num_hidden_layers, config.num_attention_heads, config.head_dim)
            for config in stack_configs(self.config).values()
        )
        # T5Gemma 2 makes the encoder's keys and values with self-attention's projections.
        layer = "cross_attn" if self.config.model_type == "t5gemma" else "self_attn"
        on_encoded = linear_flops(decoder, lambda name: f"{layer}.k_" in name or f"{layer}.v_" in name)
        on_targets = linear_flops(decoder, lambda name: "cross_attn.q_" in name or "cross_attn.o_" in name)
        own = linear_flops(decoder, lambda name: "cross_attn." not in name)
        return {
            "encoder": FlopRate(per_input=linear_flops(encoder), per_input_pair=encoder_attention),
            "decoder": FlopRate(per_target=own, per_target_pair=decoder_attention),
            "cross_attention": FlopRate(on_encoded, on_targets, per_cross_pair=decoder_attention),
            "head": FlopRate(per_target=linear_flops(self.hf_model.get_output_embeddings())),
        }


class StaticEmbedding(T5Gemma2TextScaledWordEmbedding):
    """transformers writes the end-of-image vector by boolean indexing, whose shapes depend on the data."""

    def forward(self, input_ids: Tensor) -> Tensor:
        vectors = super(T5Gemma2TextScaledWordEmbedding, self).forward(input_ids)
        vectors = vectors * self.embed_scale.to(self.weight.dtype)
        ends_image = (input_ids == self.eoi_token_index).unsqueeze(-1)
        return torch.where(ends_image, self.eoi_embedding.to(vectors.dtype), vectors)
