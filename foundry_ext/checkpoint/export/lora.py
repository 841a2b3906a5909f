"""Export a LoRA run as an adapter, or merged into its base model.

PEFT itself names and merges the tensors, on a meta-device model that is given one layer at a time.
"""

import copy
import json
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers

from foundry_ext.checkpoint.export.weights import Weight, Weights
from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG, CONFIG, plain_name
from foundry_ext.config.sections import ModelSection
from foundry_ext.errors import CheckpointError
from foundry_ext.models.configs import make_config
from foundry_ext.models.lora import merge_obstacle

_ADAPTER_PARTS = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_TOKENS = ".token_adapter"  # what trainable_token_indices adds to an embedding's name


def adapter_weights(
    weights: Weights, assets: dict[str, bytes], with_embeddings: bool, running_class: type | None
) -> Weights:
    """What belongs in `adapter_model.safetensors`. A live run knows its model's class, whoever wrote it."""
    model = _meta_model(assets, running_class)
    from peft import get_peft_model_state_dict

    named = {key: weights.get(plain_name(key)) for key in model.state_dict()}
    chosen = get_peft_model_state_dict(model, named, save_embedding_layers=with_embeddings)
    # peft trains the biases of `bias: lora_only`, and then looks for them under other names.
    for key, parameter in model.named_parameters():
        if parameter.requires_grad and key.endswith(".base_layer.bias"):
            chosen[key] = named[key]
    return {key: weight for key, weight in chosen.items() if weight is not None}


def needs_own_base(adapter: Mapping[str, Any], run: Mapping[str, Any]) -> bool:
    """Whether the adapter is wrong on the model that it names. `run` is the run's config."""
    is_random = str(adapter.get("init_lora_weights")).startswith("pissa_niter")  # which changes the base
    is_published = ModelSection(run["model"]).options.builds_published_model and not run.get("load_path")
    # Plain peft would copy the layers, but not the config's list of their types.
    return is_random or not is_published or bool(adapter.get("layer_replication"))


def base_weights(weights: Weights, assets: dict[str, bytes], running_class: type | None) -> Weights | None:
    """The model under the adapter. None if `weights` has only the adapter."""
    model = _meta_model(assets, running_class)
    base: Weights = {}
    by_tensor: dict[torch.Tensor, Weight] = {}  # The model's own ties: replicated layers share only in peft.
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not _ADAPTER_PARTS.search(key):
            if (weight := weights.get(plain_name(key))) is None:
                return None
            base[plain_name(key).replace(_TOKENS, "")] = by_tensor.setdefault(tensor, copy.copy(weight))
    return base


def merged_weights(weights: Weights, assets: dict[str, bytes]) -> tuple[Weights, bool]:
    """The base model's weights with the adapter added, and whether that untied its head."""
    model = _meta_model(assets)
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if lacking := [name for key in model.state_dict() if (name := plain_name(key)) not in weights]:
        raise CheckpointError(
            f"The checkpoint lacks {lacking[0]}, so its adapter can't be merged; model.should_save_peft_only "
            "leaves the base model out. Export the adapter, and use PEFT's merge_and_unload."
        )
    has_bias = json.loads(assets[ADAPTER_CONFIG]).get("lora_bias", False)
    if obstacle := merge_obstacle(model.get_base_model(), has_bias):
        raise CheckpointError(f"This adapter can't be merged: {obstacle}. Leave out --merge-lora.")
    merged = base_weights(weights, assets, None)
    assert merged is not None
    tied_before = _is_head_tied(model, merged)
    by_sources: dict[tuple[Weight, ...], Weight] = {}  # names that change alike keep their tie
    for path, layer in model.named_modules():
        if isinstance(layer, ModulesToSaveWrapper):
            for key in layer.original_module.state_dict():
                trained = f"{path}.modules_to_save.{model.active_adapter}.{key}"
                merged[plain_name(f"{path}.{key}")] = weights[plain_name(trained)]
        elif isinstance(layer, BaseTunerLayer) and not path.endswith(".base_layer"):
            sources = [weights[plain_name(f"{path}.{key}")] for key in layer.state_dict()]
            for key in layer.get_base_layer().state_dict():
                old = weights[plain_name(f"{path}.{key}")]
                new = Weight(old.shape, old.dtype, partial(_merged, layer, path, key, weights))
                name = plain_name(f"{path}.{key}").replace(_TOKENS, "")
                merged[name] = by_sources.setdefault((old, *sources), new)
    return merged, tied_before and not _is_head_tied(model, merged)


def _is_head_tied(model: Any, weights: Weights) -> bool:
    path = next(path for path, module in model.named_modules() if module is model.get_output_embeddings())
    head = weights[plain_name(f"{path}.weight")]
    return sum(weight is head for weight in weights.values()) > 1


def _merged(layer: Any, path: str, key: str, weights: Weights) -> torch.Tensor:
    blank = layer.state_dict()
    layer.load_state_dict({own: weights[plain_name(f"{path}.{own}")].load() for own in blank}, assign=True)
    # Where several of a module's parameters are adapted, as experts' are, each adapter wraps the last.
    adapters = [each for each in layer.modules() if isinstance(each, type(layer))]
    for adapter in adapters:
        adapter.merge()
        adapter.merged_adapters.clear()
    tensor = layer.get_base_layer().state_dict()[key]
    layer.load_state_dict(blank, assign=True)
    return tensor


def _meta_model(assets: dict[str, bytes], running_class: type | None = None) -> Any:
    try:
        import peft
    except ImportError:
        raise CheckpointError(
            "Exporting a LoRA run needs the peft extra: python -m foundry_ext.install peft"
        ) from None
    settings = json.loads(assets[CONFIG])
    # Only transformers' own classes: code that a checkpoint names or brings is never run.
    model_class: Any = running_class or getattr(transformers, settings["architectures"][0], None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise CheckpointError(
            f"{settings['architectures'][0]} is not one of transformers' own models, so its adapter can't be "
            "exported this way. Use the run's hf/ folder, or the hf_checkpointer callback."
        )
    adapter = peft.PeftConfig.from_peft_type(**json.loads(assets[ADAPTER_CONFIG]))
    if getattr(adapter, "megatron_config", None):  # PEFT would import the module that the config names.
        raise CheckpointError("An adapter with a megatron_config can't be exported.")
    if hasattr(adapter, "init_lora_weights"):
        adapter.init_lora_weights = True  # Other schemes compute from the base weights.
    adapter.layer_replication = None  # the config already counts the added layers
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = model_class(
            make_config(model_class.config_class, {**settings, "attn_implementation": "eager"})
        )
        return peft.get_peft_model(model, adapter)
