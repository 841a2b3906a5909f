"""Look inside a live run, whatever wraps, compiles or splits it: its tensors, configs and loader."""

import copy
import json
import re
import tempfile
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from composer.core import Serializable, State
from composer.models.huggingface import HuggingFaceModel, maybe_get_underlying_model
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from foundry_ext.data.tokenizer_saving import save_tokenizer
from foundry_ext.models.own_modules import OWN_SETTINGS, own_tensors
from foundry_ext.parallel.ranks import Ranks

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# The prefix, in a checkpoint, of a tensor that a subclass keeps beside its transformers model.
ADDED = "wrapper."
_WRAPPER_PARTS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "_orig_module"}
_PEFT_PARTS = {"base_layer", "original_module"}
_Config = TypeVar("_Config", PreTrainedConfig, GenerationConfig)


def plain_name(key: str) -> str:
    """A transformers or PEFT state-dict key, without what wrappers add to a base model's names."""
    # Adapters on several parameters of one module are nested, and only `base_layer` tells them apart.
    dropped = _WRAPPER_PARTS if ".base_layer.lora_" in key else _WRAPPER_PARTS | _PEFT_PARTS
    parts = [part for part in key.split(".") if part not in dropped]
    return re.sub(r"^base_model\.model\.", "", ".".join(parts))


def inner_model(wrapper: nn.Module) -> Any:
    """The transformers or PEFT model inside a Composer `HuggingFaceModel`; any other model itself."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        wrapper = wrapper.module
    return wrapper.model if isinstance(wrapper, HuggingFaceModel) else wrapper


def base_model(wrapper: nn.Module) -> Any:
    return maybe_get_underlying_model(inner_model(wrapper))


def has_adapter(wrapper: nn.Module) -> bool:
    return inner_model(wrapper) is not base_model(wrapper)


def model_class(model: nn.Module) -> type:
    """The class that `model` was built as. `fully_shard` swaps in a subclass of its own."""
    return next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))


def named_tensors(wrapper: nn.Module) -> dict[str, torch.Tensor]:
    """This process's live parameters and persistent buffers, a tied weight under each of its names."""
    # FSDP2's state-dict hook puts the sharded parameters back if an evaluation left them gathered.
    state = inner_model(wrapper).state_dict(keep_vars=True)
    if isinstance(wrapper, HuggingFaceModel):
        state |= {ADDED + key: value for key, value in own_tensors(wrapper).items()}
    return {plain_name(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def names_by_tensor(tensors: Mapping[str, torch.Tensor]) -> dict[torch.Tensor, list[str]]:
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return names


def tied_names(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> list[list[str]]:
    """Groups of names that mean one weight, over all stages. Transformers saves the first of each."""
    own = [tuple(names) for names in names_by_tensor(tensors).values() if len(names) > 1]
    return [list(group) for group in dict.fromkeys(group for theirs in ranks.gather(own) for group in theirs)]


def find_name(names: Iterable[str], ties: Iterable[list[str]], available: Container[str]) -> str | None:
    """The key of `available` that holds the tensor known by `names`."""
    wanted = list(names)
    wanted += [alias for group in ties if not set(group).isdisjoint(wanted) for alias in group]
    return next((name for name in wanted if name in available), None)


def model_assets(wrapper: nn.Module) -> dict[str, bytes]:
    """The config and tokenizer files that go beside the weights. Empty unless it is a transformers model."""
    model = base_model(wrapper)
    if not isinstance(model, PreTrainedModel):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        config = config_for_inference(model.config)
        config.architectures = [model_class(model).__name__]
        config._attn_implementation_autoset = False  # so that whoever loads it chooses the attention backend
        if model_class(model).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME):
            custom_object_save(model_class(model), folder)  # A trust_remote_code model needs its code.
        config.save_pretrained(folder)
        if model.can_generate() and model.generation_config is not None:
            # Not save_pretrained, which refuses the harmless inconsistencies of many published configs.
            config_for_inference(model.generation_config).to_json_file(Path(folder, "generation_config.json"))
        if (tokenizer := getattr(wrapper, "tokenizer", None)) is not None:
            save_tokenizer(tokenizer, folder)
        if (adapted := inner_model(wrapper)) is not model:
            adapted.peft_config[adapted.active_adapter].save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        assets = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    if isinstance(wrapper, HuggingFaceModel) and own_tensors(wrapper):
        trained = list(map(plain_name, own_tensors(wrapper, with_frozen=False)))
        assets[OWN_SETTINGS] = json.dumps({"trained": trained}).encode()
    return assets


def config_for_inference(config: _Config) -> _Config:
    """A copy with the key-value cache, which training turns off, turned on again."""
    config = copy.deepcopy(config)
    if hasattr(config, "use_cache"):
        config.use_cache = True
    return config


def components(state: State) -> dict[str, dict[str, Serializable]]:
    """What has a `state_dict` beside the model and the optimizer, by kind and by name in a checkpoint."""
    kinds = {
        "scaler": [state.scaler] if state.scaler else [],
        "algorithms": state.algorithms,
        "callbacks": state.callbacks,
    }
    named: dict[str, dict[str, Serializable]] = {kind: {} for kind in kinds}
    for kind, members in kinds.items():
        for member in reversed(members):  # Composer, which names them by class alone, keeps the last.
            name = type(member).__qualname__
            while name in named[kind]:
                name += "+"
            named[kind][name] = member
    return named


def train_loader(state: State) -> Any:
    """The training DataLoader, from inside torch_xla's prefetching wrapper if need be."""
    return getattr(state.train_dataloader, "_loader", state.train_dataloader)


def is_streaming(loader: object) -> bool:
    """Whether the loader reads a dataset of the `streaming` library, as Foundry's do."""
    return isinstance(loader, DataLoader) and hasattr(loader.dataset, "shards")
