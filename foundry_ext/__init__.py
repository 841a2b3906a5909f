"""Train T5, Llama and Gemma with Composer and LLM Foundry.

Names load on first use, so importing the package loads no torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foundry_ext.attention.select import configure_attn_implementation, print_attn_implementation
    from foundry_ext.config.convert import convert_config_to_fsdp2
    from foundry_ext.data.loaders import LoaderContext
    from foundry_ext.models.gemma import ComposerHFGemma
    from foundry_ext.models.llama import ComposerHFLlama
    from foundry_ext.models.sentinels import adapt_tokenizer_for_denoising
    from foundry_ext.models.t5 import ComposerHFT5
    from foundry_ext.models.t5gemma import ComposerHFT5Gemma
    from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
    from foundry_ext.spec import BaseModelArgs, ModelProtocol
    from foundry_ext.training.hf_trainer import get_fsdp_config, get_fsdp_training_args, use_fsdp_v2
    from foundry_ext.training.run import train
    from foundry_ext.training.specs import (
        TrainSpec,
        apply_to_train_specs,
        get_train_spec,
        register_train_spec,
    )

__version__ = "0.2.0"

__all__ = [
    "BaseModelArgs",
    "ComposerHFGemma",
    "ComposerHFLlama",
    "ComposerHFT5",
    "ComposerHFT5Gemma",
    "HuggingFaceModelWithZLoss",
    "LoaderContext",
    "ModelProtocol",
    "TrainSpec",
    "adapt_tokenizer_for_denoising",
    "apply_to_train_specs",
    "configure_attn_implementation",
    "convert_config_to_fsdp2",
    "get_fsdp_config",
    "get_fsdp_training_args",
    "get_train_spec",
    "print_attn_implementation",
    "register_train_spec",
    "train",
    "use_fsdp_v2",
]

_HOMES = {
    "BaseModelArgs": "spec",
    "ComposerHFGemma": "models.gemma",
    "ComposerHFLlama": "models.llama",
    "ComposerHFT5": "models.t5",
    "ComposerHFT5Gemma": "models.t5gemma",
    "HuggingFaceModelWithZLoss": "models.wrapper",
    "LoaderContext": "data.loaders",
    "ModelProtocol": "spec",
    "TrainSpec": "training.specs",
    "adapt_tokenizer_for_denoising": "models.sentinels",
    "apply_to_train_specs": "training.specs",
    "configure_attn_implementation": "attention.select",
    "convert_config_to_fsdp2": "config.convert",
    "get_fsdp_config": "training.hf_trainer",
    "get_fsdp_training_args": "training.hf_trainer",
    "get_train_spec": "training.specs",
    "print_attn_implementation": "attention.select",
    "register_train_spec": "training.specs",
    "train": "training.run",
    "use_fsdp_v2": "training.hf_trainer",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
