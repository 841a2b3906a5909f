"""Adds LoRA adapters whose first values, like the model's, don't depend on where it is built."""

import dataclasses
import re
import warnings
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models import hub
from foundry_ext.models.pickles import warn_if_unpickler_is_unsafe
from foundry_ext.models.structure import find_block_lists
from foundry_ext.models.weights import Initialiser, Weights, is_weightless, named_generator

_REFUSED = {
    "megatron_config": "it is for Megatron's layers",
    "use_qalora": "it is for quantised weights",
    "loftq_config": "it is for quantised weights",
    "eva_config": "it needs a pass over the data first",
    "corda_config": "it needs a pass over the data first",
    "inference_mode": "it would freeze the adapter",
    "runtime_config": "it is for peft's own offloading",
}
_INITIALISATIONS = re.compile(r"True|False|gaussian|orthogonal|olora|pissa(_niter_\d+)?")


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
                warn_if_unpickler_is_unsafe(pickled)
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
    _check_replication(model, config)
    try:
        adapted = peft.get_peft_model(model, config, revision=options.revision)
    except (ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
        raise ConfigError(f"model.peft_config doesn't fit this model: {error}") from error
    _check_round_trip(model, config)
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
    if not _INITIALISATIONS.fullmatch(str(scheme := settings.get("init_lora_weights", True))):
        raise ConfigError(
            f"model.peft_config.init_lora_weights can't be {scheme}. Use true, false, gaussian, orthogonal, "
            "olora, pissa or pissa_niter_N."
        )
    try:
        return peft.LoraConfig(**settings)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"model.peft_config: {error}") from None


def _check_replication(model: PreTrainedModel, config: Any) -> None:
    blocks = (block for blocks in find_block_lists(model) for block in blocks)
    if config.layer_replication and any(getattr(block, "is_sliding", False) for block in blocks):
        raise ConfigError(
            "model.peft_config.layer_replication would break this model's pattern of sliding windows, which "
            "its config couldn't then describe. Remove it."
        )


def _check_round_trip(model: PreTrainedModel, config: Any) -> None:
    """Refuse an adapter that would give other logits once it is merged, or loaded by plain peft."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    lookups = Counter(module.weight for module in model.modules() if isinstance(module, nn.Embedding))
    for name, layer in model.named_modules():
        is_copy = isinstance(layer, ModulesToSaveWrapper)
        if not (is_copy or isinstance(layer, BaseTunerLayer)):
            continue
        base = layer.original_module if is_copy else layer.get_base_layer()
        fault = None
        if isinstance(base, nn.Embedding):
            if model.config.is_encoder_decoder and lookups[base.weight] > 1:
                fault = "the encoder and the decoder share it, and peft would adapt only one of its uses"
            elif not is_copy and type(base).forward is not nn.Embedding.forward:
                fault = "peft leaves out its scaling. Train all of it with modules_to_save"
        elif config.lora_bias and hasattr(layer, "lora_B") and base.bias is None:
            fault = "it has no bias for lora_bias to be merged into"
        if fault:
            name = name.removesuffix(".token_adapter")
            raise ConfigError(f"model.peft_config changes {name}, and no export could hold that: {fault}.")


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
