"""Chooses the device and starts the runtime for it."""

import importlib.util
import logging
import os

import torch
from composer.utils import dist

from foundry_ext.config import RunConfig
from foundry_ext.config.layout import resolve_layout
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.runtime import Runtime

log = logging.getLogger(__name__)


def start_runtime(config: RunConfig) -> Runtime:
    device_type = _device_type(config.device)
    if config.precision == "amp_fp8" and importlib.util.find_spec("transformer_engine") is None:
        raise ConfigError("precision: amp_fp8 needs a GPU and Transformer Engine. Use amp_bf16.")
    if device_type == "xla":
        from foundry_ext.parallel.xla.runtime import XlaRuntime

        return XlaRuntime(config)
    layout = resolve_layout(config.parallelism, dist.get_world_size())
    if dist.get_world_size() == 1 and not (config.parallelism.cpu_offload and device_type == "cuda"):
        if config.parallelism.cpu_offload:
            log.info("parallelism.cpu_offload saves nothing in a CPU run.")
        return Runtime(config, layout, device_type)
    from foundry_ext.parallel.distributed import DistributedRuntime

    return DistributedRuntime(config, layout, device_type)


def has_tpu() -> bool:
    # torch_xla sets this as Composer imports it, if it finds libtpu and a chip.
    return (
        os.environ.get("PJRT_DEVICE", "").startswith("TPU")
        and importlib.util.find_spec("torch_xla") is not None
    )


def _device_type(device: str) -> str:
    if device == "auto":
        return "xla" if has_tpu() else "cuda" if torch.cuda.is_available() else "cpu"
    if device == "gpu" and not torch.cuda.is_available():
        raise ConfigError("device: gpu, but torch sees no CUDA GPU. Check the driver, or use device: auto.")
    if device == "tpu" and not has_tpu():
        raise ConfigError(
            "device: tpu, but there is none (or PJRT_DEVICE names another device). "
            "device: xla runs the same code on XLA's CPU devices."
        )
    return {"gpu": "cuda", "tpu": "xla"}.get(device, device)
