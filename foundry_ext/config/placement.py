"""What a config comes to on given devices: layout, precision and batch sizes."""

import math
from dataclasses import dataclass

from foundry_ext.config.hardware import DEVICE_TYPES, Devices
from foundry_ext.config.layout import REMAINING, Layout, resolve_layout
from foundry_ext.config.schema import RunConfig
from foundry_ext.errors import ConfigError


@dataclass(frozen=True)
class Placement:
    """Batch sizes are rows on one data-parallel device."""

    device_type: str
    layout: Layout
    precision: str
    batch_size: int
    microbatch_size: int
    eval_batch_size: int

    @property
    def microbatches(self) -> int:
        return math.ceil(self.batch_size / self.microbatch_size)


def place_run(config: RunConfig, devices: Devices) -> Placement:
    _refuse_unsupported(config, devices.type)
    parallelism = config.parallelism
    if (
        devices.slices > 1
        and parallelism.shard == REMAINING
        and "replicate" not in parallelism.model_fields_set
    ):
        parallelism = parallelism.model_copy(update={"replicate": devices.slices})
    layout = resolve_layout(parallelism, devices.count)
    rows = max(config.global_train_batch_size // layout.data_size, 1)  # check_layout refuses a remainder
    microbatch = config.device_train_microbatch_size
    if not isinstance(microbatch, int):
        # The most rows that divide the batch evenly, fit the token budget and keep a pipeline filled.
        limit = min(
            DEVICE_TYPES[devices.type].microbatch_tokens // config.max_seq_len, rows // layout.pipeline
        )
        microbatch = max((size for size in range(1, limit + 1) if rows % size == 0), default=1)
    microbatch = min(microbatch, rows)
    if config.precision == "amp_fp8" and layout.tensor > 1:
        raise ConfigError(
            "precision: amp_fp8 is not available with parallelism.tensor. Use shard, or amp_bf16."
        )
    precision = config.precision or ("amp_bf16" if devices.has_bf16 else "fp32")
    return Placement(
        devices.type, layout, precision, rows, microbatch, config.device_eval_batch_size or microbatch
    )


def _refuse_unsupported(config: RunConfig, device_type: str) -> None:
    kind = DEVICE_TYPES[device_type]
    for axis in ("pipeline", "context"):
        if kind.is_spmd and getattr(config.parallelism, axis) != 1:
            raise ConfigError(f"parallelism.{axis} is not available on {kind.label}. Use shard or tensor.")
    if kind.is_spmd and config.parallelism.cpu_offload:
        raise ConfigError(
            f"parallelism.cpu_offload is not available on {kind.label}. Remove it, and shard more."
        )
    if kind.is_spmd and config.activation_checkpointing == "selective":
        raise ConfigError(f"activation_checkpointing: selective is not available on {kind.label}. Use true.")
    if config.precision in kind.lacks_precisions:
        raise ConfigError(f"precision: {config.precision} is not available on {kind.label}. Use amp_bf16.")
