"""Llama, whose layout the base wrapper already assumes."""

from foundry_ext.config.flavors import LLAMA_FLAVORS
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss


class ComposerHFLlama(HuggingFaceModelWithZLoss):
    """Llama 1 to 3, and models published with its config, such as SmolLM2."""

    model_types = tested_model_types = ("llama",)
    flavors = LLAMA_FLAVORS
