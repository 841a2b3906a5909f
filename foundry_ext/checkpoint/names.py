"""Name a model's tensors as transformers does, whatever wraps, compiles or splits the model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from foundry_ext.checkpoint.ranks import Ranks

_WRAPPER_PARTS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "_orig_module"}
_PEFT_PARTS = {"base_layer", "original_module"}


def plain_name(key: str) -> str:
    """A transformers or PEFT state-dict key, without what wrappers add to a base model's names."""
    parts = [part for part in key.split(".") if part not in _WRAPPER_PARTS | _PEFT_PARTS]
    return re.sub(r"^base_model\.model\.", "", ".".join(parts))


def inner_model(wrapper: nn.Module) -> Any:
    """The transformers or PEFT model inside a Composer `HuggingFaceModel`; any other model itself."""
    from composer.models import HuggingFaceModel

    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        wrapper = wrapper.module
    return wrapper.model if isinstance(wrapper, HuggingFaceModel) else wrapper


def base_model(wrapper: nn.Module) -> Any:
    model = inner_model(wrapper)
    return model.get_base_model() if hasattr(model, "peft_config") else model


def model_class(model: nn.Module) -> Any:
    """The class that `model` was built as. `fully_shard` swaps in a subclass of its own."""
    return next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))


def named_tensors(wrapper: nn.Module) -> dict[str, torch.Tensor]:
    """This process's live parameters and persistent buffers, a tied weight under each of its names."""
    # FSDP2's state-dict hook puts the sharded parameters back if an evaluation left them gathered.
    state = inner_model(wrapper).state_dict(keep_vars=True)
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


def find_name(names: Iterable[str], ties: Iterable[list[str]], available: Mapping[str, Any]) -> str | None:
    """The key of `available` that holds the tensor known by `names`."""
    wanted = list(names)
    wanted += [alias for group in ties if not set(group).isdisjoint(wanted) for alias in group]
    return next((name for name in wanted if name in available), None)
