"""The one order in which a model is materialised, split, compiled, checkpointed and sharded."""

from torch import nn

from foundry_ext.config import RunConfig
from foundry_ext.errors import ConfigError
from foundry_ext.models.structure import blocks_of_other_models, find_block_lists
from foundry_ext.parallel.compile import compile_block, usable_compile_config
from foundry_ext.parallel.runtime import Runtime


def parallelize(model: nn.Module, runtime: Runtime, config: RunConfig) -> None:
    """Lay `model` out on the runtime's devices, in place and one block at a time."""
    # A pipeline stage keeps weightless stand-ins for the other stages' blocks.
    blocks = [
        (index, block)
        for block_list in find_block_lists(model)
        for index, block in enumerate(block_list)
        if next(block.parameters(), None) is not None
    ]
    recompute_every = int(config.activation_checkpointing)
    compile_config = usable_compile_config(config.compile_config, runtime.device_type)
    if not blocks and (recompute_every or compile_config is not None):
        raise ConfigError(
            f"activation_checkpointing and compile_config apply to transformer blocks, and "
            f"{type(model).__name__} has no nn.ModuleList of them. Remove these keys."
        )
    for index, block in blocks:
        runtime.materialise(model, block)
        runtime.split_block(model, block)
        # Compiled first: Dynamo would tell the recomputing wrappers apart, and compile every block anew.
        if compile_config is not None:
            compile_block(block, compile_config)
        if recompute_every and index % recompute_every == 0:
            runtime.recompute_block(block)
        runtime.shard_block(model, block)
    for block in blocks_of_other_models(model):
        runtime.materialise(model, block)
        runtime.shard_block(model, block)
    runtime.materialise(model, model)
    runtime.shard_rest(model)
