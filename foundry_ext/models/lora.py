"""Adds LoRA adapters whose first values, like the model's, don't depend on where it is built."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models import hub
from foundry_ext.models.weights import Initialiser, Weights, is_weightless, named_generator


def add_lora(model: PreTrainedModel, options: ModelOptions, weights: Weights, seed: int) -> Any:
    try:
        import peft
    except ImportError:
        raise ConfigError("LoRA needs the peft extra: pip install '.[peft]' in the checkout.") from None

    saved: dict[str, Tensor] | None = None
    if path := options.pretrained_lora_id_or_path:
        with hub.opening(path):
            config = peft.PeftConfig.from_pretrained(path, token=options.hub_token)
            saved = peft.load_peft_weights(path, device="cpu", token=options.hub_token)
        config.inference_mode = False
    else:
        config = _lora_config(peft, dict(options.peft_config or {}), model)

    derives_from_weights = config.use_dora or config.init_lora_weights not in (True, "gaussian")
    if derives_from_weights and options.init_device != "cpu":
        raise ConfigError(
            "use_dora, and init_lora_weights other than true or gaussian, start from the model's weights. "
            "Use model.init_device: cpu."
        )
    if derives_from_weights and is_weightless():
        config = dataclasses.replace(config, init_lora_weights=True)
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(f"model.peft_config doesn't fit this model: {error}") from None

    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    initialisers: dict[nn.Parameter, Initialiser] = {}
    for name, parameter in parameters.items():
        if saved is not None and (key := _saved_name(name, saved)):
            initialisers[parameter] = partial(_saved_value, saved[key], key, parameter.shape)
        elif saved is not None and ".lora_" in name:
            raise ConfigError(
                f"The adapter '{path}' has no tensor for {name}. Check that it fits this model."
            )
        elif ".modules_to_save." in name and parameter.is_meta:
            original = parameters[name.replace("modules_to_save.default", "original_module")]
            initialisers[parameter] = weights.pending[original]
        elif ".lora_" in name and not derives_from_weights:
            initialisers[parameter] = partial(_drawn_value, name, parameter.shape, config, seed)
    weights.add(initialisers)
    return adapted


def _lora_config(peft: Any, settings: dict[str, Any], model: PreTrainedModel) -> Any:
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    for key, expected in (("peft_type", "LORA"), ("task_type", task)):
        if str(settings.get(key, expected)).upper() != expected:
            raise ConfigError(f"model.peft_config.{key} must be {expected} here, not {settings[key]}.")
        settings[key] = expected
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in settings:
        if key not in known:
            raise ConfigError(f"model.peft_config.{key} is not a LoRA setting.{nearest_hint(key, known)}")
    return peft.LoraConfig(**settings)


def _saved_name(name: str, saved: dict[str, Tensor]) -> str | None:
    """peft stores tensors without the adapter's name."""
    key = name.replace(".modules_to_save.default", "").replace(".default", "")
    return next((k for k in (key, key.removesuffix(".weight")) if k in saved), None)


def _saved_value(tensor: Tensor, name: str, shape: torch.Size) -> Tensor:
    if tensor.shape != shape:
        raise ConfigError(f"The adapter's {name} is {tuple(tensor.shape)}; this model needs {tuple(shape)}.")
    return tensor


def _drawn_value(name: str, shape: torch.Size, config: Any, seed: int) -> Tensor:
    """peft's own distributions: one factor of each pair is random and the other zero."""
    value, generator = torch.zeros(shape), named_generator(seed, name)
    if ".lora_embedding_B." in name:
        return value.normal_(generator=generator)
    if ".lora_A." not in name:
        return value
    if config.init_lora_weights == "gaussian":
        return value.normal_(std=1 / shape[0], generator=generator)
    bound = shape[1] ** -0.5
    return value.uniform_(-bound, bound, generator=generator)
