"""Chooses the device and starts the runtime for it."""

import logging
import re
import sys
import warnings

import torch
from composer.utils import dist

from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import DEVICE_TYPE_OF, Devices
from foundry_ext.config.placement import Placement
from foundry_ext.errors import ConfigError
from foundry_ext.parallel import gloo
from foundry_ext.parallel.float8 import check_float8
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.parallel.xla import has_tpu

log = logging.getLogger(__name__)


def find_devices(config: RunConfig) -> Devices:
    """Those that `device` means on this machine. On XLA, this starts the runtime."""
    if config.device == "gpu" and not torch.cuda.is_available():
        raise ConfigError("device: gpu, but torch sees no CUDA GPU. Check the driver, or use device: auto.")
    if config.device == "tpu" and not has_tpu():
        raise ConfigError(
            "device: tpu, but there is none (or PJRT_DEVICE names another device). "
            "device: xla runs the same code on XLA's CPU devices."
        )
    found = "xla" if has_tpu() else "cuda" if torch.cuda.is_available() else "cpu"
    device_type = DEVICE_TYPE_OF.get(config.device, found)
    if device_type == "xla":
        from foundry_ext.parallel.xla.runtime import slice_count, start_spmd

        return Devices("xla", start_spmd(config.parallelism), has_bf16=has_tpu(), slices=slice_count())
    return Devices(device_type, dist.get_world_size(), device_type == "cuda" and _gpu_has_bf16())


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def _check_kernels() -> None:
    """Machine code runs on later cards of its generation, and PTX (`compute_`) on any later card."""
    major, minor = torch.cuda.get_device_capability()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, built_major, built_minor in builds:
        is_older = (int(built_major), int(built_minor)) <= (major, minor)
        if is_older and (kind == "compute" or int(built_major) == major):
            return
    if builds:  # ROCm's have other names
        raise ConfigError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
            f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}. Install a build that "
            "has them (see pytorch.org/get-started), or set device: cpu."
        )


def start_runtime(config: RunConfig, placement: Placement) -> Runtime:
    if placement.precision == "amp_fp8":
        check_float8(placement)
    if placement.precision == "amp_bf16" and placement.device_type == "cuda" and not _gpu_has_bf16():
        warnings.warn(
            f"The {torch.cuda.get_device_name()} only emulates bfloat16, which is slow. "
            "Use precision: amp_fp16, or fp32 for T5.",
            stacklevel=2,
        )
    if placement.device_type == "xla":
        from foundry_ext.parallel.xla.runtime import XlaRuntime

        return XlaRuntime(config, placement)
    if "torch_xla" in sys.modules:
        # Composer imports it wherever it is installed, and it then has Dynamo compile anew for every length.
        torch._dynamo.config.automatic_dynamic_shapes = True
        torch._dynamo.config.specialize_float = False
    if placement.device_type == "cuda":
        _check_kernels()
    offloads = config.parallelism.cpu_offload
    if offloads and placement.device_type == "cpu":
        log.info("parallelism.cpu_offload saves nothing in a CPU run.")
    if dist.get_world_size() == 1 and not (offloads and placement.device_type == "cuda"):
        return Runtime(config, placement)
    from foundry_ext.parallel.distributed import DistributedRuntime

    gloo.choose_interface()
    return DistributedRuntime(config, placement)
