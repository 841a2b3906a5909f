"""What is special about Gemma."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from foundry_ext.config.flavors import GEMMA_FLAVORS
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss


class ComposerHFGemma(HuggingFaceModelWithZLoss):
    """Gemma 1, Gemma 2, and the text model of Gemma 3."""

    model_types = tested_model_types = ("gemma", "gemma2", "gemma3_text")
    flavors = GEMMA_FLAVORS
    unused_tokens = ("<image_soft_token>",)  # the last of Gemma 3's tokenizer, which the 1B model lacks

    @classmethod
    def correct_config(cls, config: PreTrainedConfig) -> None:
        # Gemma 1's published configs say gelu, though it was trained with the tanh form.
        if config.model_type == "gemma" and config.hidden_act == "gelu":
            config.hidden_act = vars(config).get("hidden_activation") or "gelu_pytorch_tanh"

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        # Its norms multiply by 1 + weight.
        return torch.zeros(shape) if len(shape) == 1 else super().initial_weight(name, shape, generator)
