"""The modules that a subclass keeps beside its transformers model, and reading them from an export."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError
from foundry_ext.models import hub
from foundry_ext.models.weights import Weights

log = logging.getLogger(__name__)

# In a folder of their own, since servers and converters take any weights beside config.json for the model's.
OWN_WEIGHTS = "subclass/weights.safetensors"
OWN_SETTINGS = "subclass/config.json"


def own_tensors(wrapper: nn.Module, with_frozen: bool = True) -> dict[str, Tensor]:
    """Their parameters and buffers by name, with or without those of wholly frozen modules."""
    left_out = ["model."]
    if not with_frozen:
        left_out += [f"{name}." for name, child in wrapper.named_children() if is_frozen(child)]
    everything = nn.Module.state_dict(wrapper, keep_vars=True)  # Composer's may hold only an adapter
    return {name: value for name, value in everything.items() if not name.startswith(tuple(left_out))}


def is_frozen(module: nn.Module) -> bool:
    return {each.requires_grad for each in module.parameters()} == {False}


def reading_own_modules(constructor: Callable[..., None]) -> Callable[..., None]:
    """A subclass's `__init__`, after which the modules that it has made get their exported values."""

    @functools.wraps(constructor)
    def construct(self: Any, *args: object, **kwargs: object) -> None:
        constructor(self, *args, **kwargs)
        if type(self).__init__ is construct:  # which is not so if a further subclass has called it
            _read(self, self._built_with, self.weights)

    return construct


@torch.no_grad()
def _read(wrapper: nn.Module, options: ModelOptions, weights: Weights) -> None:
    path = options.pretrained_model_name_or_path if options.loads_weights else None
    if adapter := options.pretrained_lora_id_or_path:
        path, options = adapter, options.model_copy(update={"revision": None})
    # A teacher alone is no reason to ask the hub, which may be out of reach.
    if not path or not own_tensors(wrapper, with_frozen=os.path.isdir(path)):
        return
    with hub.opening(path):
        source = options.model_copy(update={"pretrained_model_name_or_path": path})
        file = hub.fetch_first(source, [OWN_WEIGHTS])
    live = own_tensors(wrapper)
    for name, value in (load_file(file) if file else {}).items():
        if name not in live:
            log.info("'%s' has %s, for which %s has no place.", path, name, type(wrapper).__name__)
        elif value.shape != live[name].shape:
            shapes = f"{list(value.shape)} there and {list(live[name].shape)} here"
            raise ConfigError(f"'{path}': {name} is {shapes}. To start that module afresh, rename it.")
        elif live[name].is_meta:
            weights.add({cast(nn.Parameter, live[name]): value.clone})
        else:
            live[name].copy_(value)
