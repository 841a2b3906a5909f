"""SPMD on XLA: TPUs, and the CPU devices that stand in for them. This file imports no library."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from foundry_ext.errors import ConfigError

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0063": "v5e",
    "0x0062": "v5p",
    "0x006f": "v6e",
    "0x0076": "v7x",
}

_FLAGS = {
    # Or every sharded matmul becomes a loop over pieces of its weight, too narrow for the matrix unit.
    "xla_tpu_enable_windowed_einsum_for_all_gather": "false",
    "xla_tpu_enable_windowed_einsum_for_reduce_scatter": "false",
    # torch_xla sets the rest itself, but only where it finds a chip.
    "xla_latency_hiding_scheduler_rerun": "1",
    "xla_tpu_prefer_async_allgather_to_allreduce": "true",
    "xla_tpu_enable_flash_attention": "false",
    "xla_enable_async_all_gather": "true",
}
# From v5 on, a collective overlaps computation only when the two are fused.
_OVERLAP_FLAGS = {
    "xla_enable_async_collective_permute": "true",
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_FLAGS_BY_GENERATION: Mapping[str, Mapping[str, str]] = {
    "v5e": _OVERLAP_FLAGS,
    "v5p": _OVERLAP_FLAGS,
    "v6e": {**_OVERLAP_FLAGS, "xla_tpu_scoped_vmem_limit_kib": "98304"},
}


def has_tpu() -> bool:
    # torch_xla sets this as Composer imports it, if it finds libtpu and a chip.
    is_chosen = os.environ.get("PJRT_DEVICE", "").startswith("TPU")
    return is_chosen and importlib.util.find_spec("torch_xla") is not None


def attached_generation() -> str | None:
    """Of the TPU in this machine, if any, found with none of its software."""
    for device in PCI_DEVICES.glob("*"):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        if vendor == _GOOGLE and model in _GENERATIONS:
            return _GENERATIONS[model]
    return None


def prepare_pjrt_device(device: str) -> None:
    """Before torch_xla is imported: leave it to find a chip only if there is one that it can drive."""
    if "PJRT_DEVICE" in os.environ or "TPU_LIBRARY_PATH" in os.environ:
        return
    generation = attached_generation()
    missing = [name for name in ("torch_xla", "libtpu") if importlib.util.find_spec(name) is None]
    if generation and missing and device in ("auto", "xla", "tpu"):
        raise ConfigError(
            f"This machine has a TPU {generation}, but not {' or '.join(missing)}. Install the `tpu` extra "
            "(python -m foundry_ext.install tpu), or set device: cpu."
        )
    if missing or not generation:
        os.environ["PJRT_DEVICE"] = "CPU"  # or merely importing torch_xla prints a warning


def libtpu_init_args(generation: str | None) -> str:
    """The compiler's flags: those in LIBTPU_INIT_ARGS, and ours where it doesn't name them."""
    given = os.environ.get("LIBTPU_INIT_ARGS", "").split()
    named = {flag.lstrip("-").partition("=")[0].removeprefix("no") for flag in given}
    ours = {**_FLAGS, **_FLAGS_BY_GENERATION.get(generation or "", {})}
    return " ".join([*(f"--{name}={value}" for name, value in ours.items() if name not in named), *given])
