"""Adds LoRA adapters whose first values, like the model's, don't depend on where it is built."""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models import hub
from foundry_ext.models.pickles import load_weights
from foundry_ext.models.structure import find_block_lists
from foundry_ext.models.weights import Initialiser, Weights, is_weightless, named_generator

_REFUSED = {
    "megatron_config": "it is for Megatron's layers",
    "inference_mode": "it would freeze the adapter",
    "runtime_config": "it is for peft's own offloading",
}
_WITHOUT_EFFECT = {
    "use_qalora": "it is for quantised weights",
    "loftq_config": "it is for quantised weights",
    "eva_config": "it needs a pass over the data first",
    "corda_config": "it needs a pass over the data first",
}
_INITIALISATIONS = re.compile(r"True|False|(?i:gaussian|olora)|eva|orthogonal|pissa(_niter_\d+)?")


def add_lora(model: PreTrainedModel, options: ModelOptions, weights: Weights, seed: int) -> Any:
    try:
        import peft
    except ImportError:
        raise ConfigError("LoRA needs the peft extra: pip install '.[peft]' in the checkout.") from None

    saved: dict[str, Tensor] | None = None
    if path := options.pretrained_lora_id_or_path:
        with hub.opening(path):
            config = peft.PeftConfig.from_pretrained(path, token=options.hub_token)
            found = partial(
                cached_file, path, token=options.hub_token, _raise_exceptions_for_missing_entries=False
            )
            if not found("adapter_model.safetensors") and (pickled := found("adapter_model.bin")):
                saved = load_weights(pickled, options.load_trust_pickle)
            else:
                saved = peft.load_peft_weights(path, device="cpu", token=options.hub_token)
        config.inference_mode, config.revision = False, None
    else:
        config = _lora_config(peft, dict(options.peft_config or {}), model)

    derives_from_weights = config.use_dora or config.init_lora_weights not in (True, "gaussian")
    if (derives_from_weights or config.trainable_token_indices) and options.init_device != "cpu":
        raise ConfigError(
            "use_dora, trainable_token_indices, and init_lora_weights other than true or gaussian start "
            "from the model's weights. Use model.init_device: cpu."
        )
    if derives_from_weights and is_weightless():
        config = dataclasses.replace(config, init_lora_weights=True)
    try:
        adapted = peft.get_peft_model(model, config, revision=options.revision)
    except (ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
        raise ConfigError(f"model.peft_config doesn't fit this model: {error}") from error
    _check_embeddings(model)
    if obstacle := merge_obstacle(model, config):
        warnings.warn(
            f"model.peft_config: this run can be exported only as an adapter, and not merged: {obstacle}.",
            stacklevel=1,
        )
    _warn_about_unmatched_names(model, config)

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
        if key in _REFUSED and settings[key]:
            raise ConfigError(f"model.peft_config.{key} can't be used, as {_REFUSED[key]}. Remove it.")
        if key in _WITHOUT_EFFECT and settings[key]:
            warnings.warn(f"model.peft_config.{key} has no effect, as {_WITHOUT_EFFECT[key]}.", stacklevel=1)
    if settings.get("init_lora_weights") == "eva":
        warnings.warn(
            "model.peft_config.init_lora_weights: eva acts as true, as it needs a pass over the data first.",
            stacklevel=1,
        )
    if not _INITIALISATIONS.fullmatch(str(scheme := settings.get("init_lora_weights", True))):
        raise ConfigError(
            f"model.peft_config.init_lora_weights can't be {scheme}. Use true, false, gaussian, orthogonal, "
            "olora, pissa or pissa_niter_N."
        )
    try:
        return peft.LoraConfig(**settings)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"model.peft_config: {error}") from None


def _check_embeddings(model: PreTrainedModel) -> None:
    """Refuse what peft would get wrong even as an adapter."""
    for name, layer, base in _adapted_layers(model):
        if not isinstance(base, nn.Embedding):
            continue
        fault = None
        if hasattr(layer, "trainable_tokens_delta") and _is_scaled(base):
            fault = "peft would drop its scaling. Train all of it with modules_to_save"
        elif hasattr(layer, "lora_embedding_A") and _is_shared(model, base) and "." in name:
            fault = (
                "no export could hold that, since transformers gives the encoder and the decoder one module"
            )
        if fault:
            raise ConfigError(f"model.peft_config changes {name}, but {fault}.")
        if _is_shared(model, base) and "." not in name:
            warnings.warn(
                f"model.peft_config changes {name}, but that has no effect on what the encoder and the "
                "decoder read.",
                stacklevel=1,
            )


def merge_obstacle(model: PreTrainedModel, config: Any) -> str | None:
    """Why no plain model gives the logits of this adapted one."""
    if breaks_window_pattern(model, config.layer_replication):
        return "layer_replication breaks the pattern of sliding windows"
    for name, layer, base in _adapted_layers(model):
        is_lora = hasattr(layer, "lora_B")
        if not isinstance(base, nn.Embedding):
            if is_lora and config.lora_bias and base.bias is None:
                return f"{name} has no bias for lora_bias to go into"
        elif _is_shared(model, base):
            return f"the encoder and the decoder share {name}"
        elif _is_scaled(base) and not hasattr(layer, "modules_to_save"):
            return f"peft leaves the scaling of {name} out of its adapter"
    return None


def breaks_window_pattern(model: nn.Module, layer_replication: Any) -> bool:
    """Whether copied layers may be of another kind than the config gives to their places."""
    blocks = (block for blocks in find_block_lists(model) for block in blocks)
    return bool(layer_replication) and any(getattr(block, "is_sliding", False) for block in blocks)


def _adapted_layers(model: PreTrainedModel) -> Iterator[tuple[str, Any, Any]]:
    """Each layer that peft has wrapped: its name, the wrapper, and the layer itself."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for name, layer in model.named_modules():
        if isinstance(layer, ModulesToSaveWrapper):
            yield name, layer, layer.original_module
        elif isinstance(layer, BaseTunerLayer):
            yield name.removesuffix(".token_adapter"), layer, layer.get_base_layer()


def _is_shared(model: PreTrainedModel, embedding: nn.Embedding) -> bool:
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    uses = sum(isinstance(module, nn.Embedding) and module.weight is embedding.weight for module in modules)
    return model.config.is_encoder_decoder and uses > 1


def _is_scaled(embedding: nn.Embedding) -> bool:
    return type(embedding).forward is not nn.Embedding.forward


def _warn_about_unmatched_names(model: PreTrainedModel, config: Any) -> None:
    """peft complains only if none of the targets matches."""
    paths = [f".{path}" for path, _ in model.named_modules()]
    for key in ("target_modules", "modules_to_save"):
        names = getattr(config, key) or ()
        for name in () if isinstance(names, str) else sorted(names):
            if not any(path.endswith(name) for path in paths):
                warnings.warn(f"model.peft_config.{key}: this model has no '{name}'.", stacklevel=1)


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
