"""FSDPv2 settings for `transformers.Trainer` on XLA. Importing this imports neither torch nor torch_xla."""

import functools
from typing import Any

from foundry_ext.errors import ConfigError


def use_fsdp_v2() -> None:
    """Turn XLA's SPMD mode on. Call it before anything is put on an XLA device."""
    try:
        import torch_xla.runtime
    except ImportError as error:
        raise ConfigError(
            f"use_fsdp_v2 needs torch_xla, which can't be imported ({error}). "
            "Add it with: python -m foundry_ext.install xla"
        ) from error
    if not torch_xla.runtime.is_spmd():
        torch_xla.runtime.use_spmd()
    _mend_trainer()


@functools.cache
def _mend_trainer() -> None:
    """Under XLA's FSDP, transformers 5's Trainer unties tied weights, and never makes its optimizer."""
    from torch import nn
    from transformers import Trainer

    wrap_model = Trainer._wrap_model

    def wrap_and_mend(
        trainer: Trainer, model: nn.Module, training: bool = True, **options: object
    ) -> nn.Module:
        if not (training and trainer.is_fsdp_xla_v2_enabled):
            return wrap_model(trainer, model, training, **options)
        holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                holders.setdefault(parameter, []).append((module, name))
        wrapped = wrap_model(trainer, model, training, **options)
        for (first, first_name), *others in holders.values():
            for module, name in others:
                module.register_parameter(name, first.get_parameter(first_name))
        trainer.create_optimizer()
        return wrapped

    Trainer._wrap_model = wrap_and_mend


def get_fsdp_config(*class_names: str) -> dict[str, object]:
    """A `fsdp_config` for `TrainingArguments` that shards and checkpoints the modules of these classes."""
    if not class_names or not all(isinstance(name, str) and name for name in class_names):
        raise ConfigError(
            "get_fsdp_config takes the names of the classes to wrap, as in "
            f"get_fsdp_config('LlamaDecoderLayer'), but got {class_names!r}."
        )
    return {
        "transformer_layer_cls_to_wrap": list(class_names),
        "xla": True,
        "xla_fsdp_v2": True,
        "xla_fsdp_grad_ckpt": True,
    }


def get_fsdp_training_args(model: Any) -> dict[str, object]:
    """The `TrainingArguments` keywords that shard a model of a registered family, with or without PEFT."""
    from foundry_ext.training.specs import spec_for_model_type, train_specs

    model = getattr(model, "hf_model", model)
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    names = _block_class_names(model) if model_type and spec_for_model_type(model_type) else []
    if not names:
        raise ConfigError(
            f"{type(model).__name__} is not a model of a registered family ({', '.join(train_specs())}). "
            "Name its block classes yourself, with "
            "{'fsdp': True, 'fsdp_config': get_fsdp_config('MyDecoderLayer')}."
        )
    return {"fsdp": True, "fsdp_config": get_fsdp_config(*names)}


def _block_class_names(model: Any) -> list[str]:
    """The classes of the blocks that our own runs shard."""
    from foundry_ext.models.structure import find_block_lists

    return list(dict.fromkeys(type(block).__name__ for blocks in find_block_lists(model) for block in blocks))
