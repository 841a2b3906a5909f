"""The one order in which a model is materialised, split, compiled, checkpointed and sharded."""

from torch import nn

from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.layout import Layout
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import blocks_of_other_models, describe
from foundry_ext.models.experts import routes_by_value
from foundry_ext.parallel.compile import compile_block, usable_compile_config
from foundry_ext.parallel.float8 import use_float8
from foundry_ext.parallel.recompute import recompute_in_backward, selective_checkpoint
from foundry_ext.parallel.runtime import Runtime


def parallelize(model: nn.Module, runtime: Runtime, config: RunConfig) -> None:
    """Lay `model` out on the runtime's devices, in place and one block at a time."""
    refuse_varying_work(model, runtime.layout, runtime.device_type)
    # A pipeline stage keeps weightless stand-ins for the other stages' blocks.
    blocks = [
        (index, block)
        for block_list in describe(model).block_lists
        for index, block in enumerate(block_list)
        if next(block.parameters(), None) is not None
    ]
    recompute_every, selective = config.recompute_every, config.activation_checkpointing == "selective"
    compile_config = usable_compile_config(config.compile_config, runtime.device_type)
    if not blocks and (config.activation_checkpointing or compile_config is not None):
        raise ConfigError(
            f"activation_checkpointing and compile_config apply to transformer blocks, and "
            f"{type(model).__name__} has no nn.ModuleList of them. Remove these keys."
        )
    if runtime.precision == "amp_fp8":
        use_float8([block for _, block in blocks], runtime, is_compiled=compile_config is not None)
    for index, block in blocks:
        runtime.materialise(model, block)
        runtime.split_block(model, block)
        # Compiled first: Dynamo would tell the recomputing wrappers apart, and compile every block anew.
        if compile_config is not None:
            compile_block(block, compile_config, selective)
        elif selective:
            recompute_in_backward(block, selective_checkpoint)
        if recompute_every and index % recompute_every == 0:
            runtime.recompute_block(block)
        runtime.shard_block(model, block)
    for block in blocks_of_other_models(model):
        runtime.materialise(model, block)
        runtime.shard_block(model, block)
    runtime.materialise(model, model)
    runtime.shard_rest(model)


def refuse_varying_work(model: nn.Module, layout: Layout, device_type: str) -> None:
    """Refuse a model that decides as it runs what to compute, where the devices must agree on that."""
    description = describe(model)
    settings = vars(description.config) if description.config else {}
    layerdrop_keys = [key for key, value in settings.items() if key.endswith("layerdrop") and value]
    if DEVICE_TYPES[device_type].is_spmd:
        if layout.devices > 1 and routes_by_value(description.network):
            raise ConfigError(
                "This model's experts take tensors whose shapes depend on the data, which XLA can't split "
                "over devices. Train it on GPUs or CPUs."
            )
    # FSDP2 would hang, or put one block's weights together from two.
    elif layout.devices > layout.tensor and layerdrop_keys:
        raise ConfigError(
            "LayerDrop skips blocks at random, and the ranks would skip different ones. "
            f"In model.config_overrides, set {' and '.join(layerdrop_keys)} to 0."
        )
