"""Adds LoRA adapters whose first values, like the model's, don't depend on where it is built."""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models import hub
from foundry_ext.models.pickles import load_weights
from foundry_ext.models.stacks import find_expert_stacks
from foundry_ext.models.structure import VISION_PARTS
from foundry_ext.models.weights import Initialiser, Weights, is_weightless, named_generator

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

# The settings with which an export is tested to give the trained logits. peft's others need quantised
# weights, Megatron or a pass over the data, or are variants of LoRA with weights of their own.
SETTINGS = [
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "init_lora_weights",
    "rank_pattern",
    "alpha_pattern",
    "bias",
    "lora_bias",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "layer_replication",
    "modules_to_save",
    "trainable_token_indices",
    "fan_in_fan_out",
    "peft_type",
    "task_type",
    "peft_version",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
]
_INITIALISATIONS = re.compile(r"True|False|(?i:gaussian|olora)|orthogonal|pissa(_niter_\d+)?")


def add_lora(model: PreTrainedModel, options: ModelOptions, weights: Weights, seed: int) -> "PeftModel":
    """Wrap the model in peft's, and add the adapter's first values to `weights`."""
    try:
        import peft
    except ImportError:
        raise ConfigError("LoRA needs the peft extra: python -m foundry_ext.install peft") from None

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
        config = _lora_config(dict(options.peft_config or {}), model)
        _check_names(model, config)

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
    for name, _, base in _adapted_layers(model):
        if name.rpartition(".")[2] == "shared" and _is_shared(model, base):
            raise ConfigError(
                f"model.peft_config changes {name}, which has no effect on what the encoder and the decoder "
                "read. Put embed_tokens in target_modules or modules_to_save."
            )
    # peft copies the layers, but not the config's list of which have a sliding window.
    if (ranges := config.layer_replication) and (kinds := vars(model.config).get("layer_types")):
        model.config.layer_types = [kinds[index] for start, end in ranges for index in range(start, end)]
    if obstacle := merge_obstacle(model, config.lora_bias):
        warnings.warn(
            f"model.peft_config: this run can be exported only as an adapter, and not merged: {obstacle}.",
            stacklevel=1,
        )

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


def _lora_config(settings: dict[str, Any], model: PreTrainedModel) -> "LoraConfig":
    from peft import LoraConfig

    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    for key, expected in (("peft_type", "LORA"), ("task_type", task)):
        if str(settings.get(key, expected)).upper() != expected:
            raise ConfigError(f"model.peft_config.{key} must be {expected} here, not {settings[key]}.")
        settings[key] = expected
    defaults = vars(LoraConfig())
    for key, value in list(settings.items()):
        if key in SETTINGS:
            continue
        if key not in defaults:
            raise ConfigError(f"model.peft_config.{key} is not a LoRA setting.{nearest_hint(key, SETTINGS)}")
        if value and value != defaults[key]:
            raise ConfigError(
                f"model.peft_config.{key} isn't supported: it would have no effect here, or one that an "
                "export can't reproduce. Remove it."
            )
        del settings[key]
    if not _INITIALISATIONS.fullmatch(str(scheme := settings.get("init_lora_weights", True))):
        raise ConfigError(
            f"model.peft_config.init_lora_weights can't be {scheme}. Use true, false, gaussian, orthogonal, "
            "olora, pissa or pissa_niter_N."
        )
    if any(name.endswith(VISION_PARTS) for name, _ in model.named_modules()):
        given = settings.get("exclude_modules") or []
        patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given]
        settings["exclude_modules"] = "|".join([*patterns, *(f".*{name}.*" for name in VISION_PARTS)])
    try:
        return LoraConfig(**settings)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"model.peft_config: {error}") from None


def _check_names(model: PreTrainedModel, config: "LoraConfig") -> None:
    """peft complains only if none of the targets matches."""
    paths = [f".{path}" for path, _ in model.named_modules()]
    if find_expert_stacks(model):  # peft takes the names that these layers had before they were stacked
        paths += [".w1", ".w2", ".w3", ".gate_proj", ".up_proj"]
    paths += [f".{path}" for path, _ in model.named_parameters()]
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        names = vars(config)[key] or ()
        for name in () if isinstance(names, str) else sorted(names):
            if not any(path.endswith(name) for path in paths):
                raise ConfigError(f"model.peft_config.{key}: this model has no '{name}'. Remove or mend it.")


def merge_obstacle(model: PreTrainedModel, has_lora_bias: bool) -> str | None:
    """Why no plain model gives the logits of this adapted one."""
    from peft.tuners.lora import LoraLayer

    for name, layer, base in _adapted_layers(model):
        if _is_shared(model, base):
            return f"the encoder and the decoder share {name}"
        lacks_bias = isinstance(base, nn.Linear) and base.bias is None
        if has_lora_bias and lacks_bias and isinstance(layer, LoraLayer):
            return f"{name} has no bias for lora_bias to go into"
    return None


def _adapted_layers(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Each layer that peft has wrapped: its name, the wrapper, and the layer itself."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for name, layer in model.named_modules():
        if isinstance(layer, ModulesToSaveWrapper):
            yield name, layer, layer.original_module
        elif isinstance(layer, BaseTunerLayer):
            yield name.removesuffix(".token_adapter"), layer, layer.get_base_layer()


def _is_shared(model: PreTrainedModel, layer: nn.Module) -> bool:
    """Whether this is the embedding that both stacks of an encoder-decoder read."""
    is_vocabulary = isinstance(layer, nn.Embedding) and len(layer.weight) == model.config.vocab_size
    return model.config.is_encoder_decoder and is_vocabulary


def _saved_name(name: str, saved: dict[str, Tensor]) -> str | None:
    """peft stores tensors without the adapter's name."""
    key = name.replace(".modules_to_save.default", "").replace(".default", "")
    return next((k for k in (key, key.removesuffix(".weight")) if k in saved), None)


def _saved_value(tensor: Tensor, name: str, shape: torch.Size) -> Tensor:
    if tensor.shape != shape:
        raise ConfigError(f"The adapter's {name} is {tuple(tensor.shape)}; this model needs {tuple(shape)}.")
    return tensor


def _drawn_value(name: str, shape: torch.Size, config: "LoraConfig", seed: int) -> Tensor:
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
