"""`precision: amp_fp8`: torchao's float8 linear layers in the blocks, and bfloat16 for everything else."""

import importlib.util
import warnings

import torch
from torch import nn

from foundry_ext.config.placement import Placement
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.runtime import Runtime

_MULTIPLE = 16  # of a layer's sizes, for the float8 matrix units


def check_float8(placement: Placement) -> None:
    if importlib.util.find_spec("torchao") is None:
        raise ConfigError("precision: amp_fp8 needs the float8 extra: python -m foundry_ext.install float8")
    if placement.device_type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        raise ConfigError(
            f"precision: amp_fp8 needs float8 matrix units (an L4, an H100 or newer), which the "
            f"{torch.cuda.get_device_name()} lacks. Use amp_bf16."
        )


def use_float8(blocks: list[nn.Module], runtime: Runtime, is_compiled: bool) -> None:
    """Swap the blocks' linear layers, keeping their parameters and names.

    Scales come from each tensor as it is multiplied, so there is no state to save. A CPU rounds in the same
    way and multiplies in float32.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # A subclass would lose its own forward method. An adapter is too narrow to gain anything.
    layers = {
        layer
        for block in blocks
        for name, layer in block.named_modules()
        if type(layer) is nn.Linear
        and "lora_" not in name
        and layer.in_features % _MULTIPLE == layer.out_features % _MULTIPLE == 0
    }
    if not layers and runtime.composer_precision != "amp_fp8":
        raise ConfigError(
            "precision: amp_fp8 applies to the blocks' nn.Linear layers whose sizes are multiples of 16, "
            "and this model has none. Use amp_bf16."
        )
    if layers and not is_compiled:
        warnings.warn("amp_fp8 gains speed only on a GPU with compile_config: {}.", stacklevel=2)
    # Tokens are the inner dimension of a weight's gradient, and may be any number.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=runtime.device_type == "cpu")
    for block in blocks:
        convert_to_float8_training(block, module_filter_fn=lambda layer, _: layer in layers, config=config)
