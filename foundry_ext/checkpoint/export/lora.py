"""Export a LoRA run as an adapter, or merged into its base model.

PEFT itself names and merges the tensors, on a meta-device model that is given one layer at a time.
"""

import json
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from foundry_ext.checkpoint.export.weights import Weight, Weights
from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG, CONFIG, plain_name
from foundry_ext.errors import CheckpointError


def adapter_weights(
    weights: Weights, assets: dict[str, bytes], with_embeddings: bool, running_class: type | None
) -> Weights:
    """What belongs in `adapter_model.safetensors`. A live run knows its model's class, whoever wrote it."""
    model = _meta_model(assets, running_class)
    from peft import get_peft_model_state_dict

    named = {key: weights.get(plain_name(key)) for key in model.state_dict()}
    chosen = get_peft_model_state_dict(model, named, save_embedding_layers=with_embeddings)
    return {key: weight for key, weight in chosen.items() if weight is not None}


def merged_weights(weights: Weights, assets: dict[str, bytes]) -> tuple[Weights, bool]:
    """The base model's weights with the adapter added, and whether that untied any weights."""
    model = _meta_model(assets)
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if lacking := [name for key in model.state_dict() if (name := plain_name(key)) not in weights]:
        raise CheckpointError(
            f"The checkpoint lacks {lacking[0]}, so its adapter can't be merged; model.should_save_peft_only "
            "leaves the base model out. Export the adapter, and use PEFT's merge_and_unload."
        )
    merged = dict(weights)
    changed = []
    for path, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper):
            continue
        is_copy = isinstance(layer, ModulesToSaveWrapper)
        base = layer.original_module if is_copy else layer.get_base_layer()
        for key in layer.state_dict():
            merged.pop(plain_name(f"{path}.{key}"), None)
        for key in base.state_dict():
            name = plain_name(f"{path}.{key}")
            changed.append(weights[name])
            if is_copy:
                merged[name] = weights[plain_name(f"{path}.modules_to_save.{model.active_adapter}.{key}")]
            else:
                old = weights[name]
                merged[name] = Weight(old.shape, old.dtype, partial(_merged, layer, path, key, weights))

    untied = any(sum(weight is other for other in weights.values()) > 1 for weight in changed)
    if untied:  # Each name of the former tie now needs a tensor of its own.
        merged = {name: Weight(weight.shape, weight.dtype, weight.load) for name, weight in merged.items()}
    return merged, untied


def _merged(layer: Any, path: str, key: str, weights: Weights) -> torch.Tensor:
    blank = layer.state_dict()
    layer.load_state_dict({own: weights[plain_name(f"{path}.{own}")].load() for own in blank}, assign=True)
    layer.merge()
    tensor = layer.get_base_layer().state_dict()[key]
    layer.merged_adapters.clear()
    layer.load_state_dict(blank, assign=True)
    return tensor


def _meta_model(assets: dict[str, bytes], running_class: type | None = None) -> Any:
    try:
        import peft
    except ImportError:
        raise CheckpointError(
            "Exporting a LoRA run needs the peft extra: pip install '.[peft]' in the checkout."
        ) from None
    settings = json.loads(assets[CONFIG])
    # Only transformers' own classes: code that a checkpoint names or brings is never run.
    model_class: Any = running_class or getattr(transformers, settings["architectures"][0], None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise CheckpointError(
            f"{settings['architectures'][0]} is not one of transformers' own models, so its adapter can't be "
            "exported this way. Use the run's hf/ folder, or the hf_checkpointer callback."
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ADAPTER_CONFIG).write_bytes(assets[ADAPTER_CONFIG])
        adapter = peft.PeftConfig.from_pretrained(folder)
    if getattr(adapter, "megatron_config", None):  # PEFT would import the module that the config names.
        raise CheckpointError("An adapter with a megatron_config can't be exported.")
    if hasattr(adapter, "init_lora_weights"):
        adapter.init_lora_weights = True  # Other schemes compute from the base weights.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = model_class(model_class.config_class.from_dict(settings, attn_implementation="eager"))
        return peft.get_peft_model(model, adapter)
