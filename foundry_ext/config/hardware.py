"""The kinds of device, and the accelerators that runs can be planned for, with their makers' figures."""

import math
import re
from dataclasses import dataclass

from foundry_ext.errors import ConfigError, nearest_hint

GIB = 2**30


@dataclass(frozen=True)
class DeviceType:
    """What differs between torch's device types, for code that has no runtime to ask."""

    label: str
    microbatch_tokens: int  # enough to keep its matrix units busy; more would only cost memory
    utilisation: float  # the share of its peak that a plan assumes
    is_spmd: bool = False  # one compiled program drives all the devices
    lacks_precisions: tuple[str, ...] = ()
    planned_tokens: int = 0  # where each microbatch costs launches, it grows to this many if memory allows


DEVICE_TYPES = {
    "cpu": DeviceType("a CPU", 4096, 0.6),
    "cuda": DeviceType("a GPU", 8192, 0.4, planned_tokens=65536),
    "xla": DeviceType("XLA", 8192, 0.4, is_spmd=True, lacks_precisions=("amp_fp16", "amp_fp8")),
}
# The values of a config's `device`, but for `auto`.
DEVICE_TYPE_OF = {"cpu": "cpu", "gpu": "cuda", "xla": "xla", "tpu": "xla"}


@dataclass(frozen=True)
class Devices:
    """Those that a run has, or is planned for."""

    type: str
    count: int
    has_bf16: bool
    slices: int = 1  # of a TPU, joined by a network that is far slower than their own wiring


@dataclass(frozen=True)
class Hardware:
    """One device. Rates are dense FLOP/s."""

    label: str
    device_type: str
    memory: int
    half_precision_flops: float
    fp32_flops: float | None  # None where the maker gives no figure
    per_host: int
    per_pod_host: int | None = None  # where a slice of several hosts has smaller ones

    def hosts(self, chips: int) -> int:
        return 1 if chips <= self.per_host else math.ceil(chips / (self.per_pod_host or self.per_host))

    def peak_flops(self, precision: str) -> float | None:
        return self.fp32_flops if precision == "fp32" else self.half_precision_flops


HARDWARE = {
    "v4": Hardware("TPU v4", "xla", 32 * GIB, 275e12, None, 4),
    "v5e": Hardware("TPU v5e", "xla", 16 * GIB, 197e12, None, 8, per_pod_host=4),
    "v5p": Hardware("TPU v5p", "xla", 95 * GIB, 459e12, None, 4),
    "v6e": Hardware("TPU v6e", "xla", 32 * GIB, 918e12, None, 8, per_pod_host=4),
    # An Ironwood chip shows itself as two devices, each with half its memory and half its 2,307 TFLOP/s.
    "v7x": Hardware("TPU7x (half a chip)", "xla", 96 * GIB, 1153.5e12, None, 8),
    "a100": Hardware("A100 80 GB", "cuda", 80 * GIB, 312e12, 19.5e12, 8),
    "a100-40gb": Hardware("A100 40 GB", "cuda", 40 * GIB, 312e12, 19.5e12, 8),
    "h100": Hardware("H100 SXM", "cuda", 80 * GIB, 989.5e12, 67e12, 8),
    "h100-pcie": Hardware("H100 PCIe", "cuda", 80 * GIB, 756.5e12, 51e12, 8),
    # These two have a little less memory than the 141 and 180 GB on their labels.
    "h200": Hardware("H200 SXM", "cuda", 140 * GIB, 989.5e12, 67e12, 8),
    "b200": Hardware("B200", "cuda", 179 * GIB, 2250e12, 75e12, 8),
}

# How drivers and cloud consoles spell them, once case and punctuation are gone. The first match wins.
_SPELLINGS = {
    "v4": r"^(tpu)?v4$",
    "v5e": r"^(tpu)?v5(e|lite(pod)?)$",
    "v5p": r"^(tpu)?v5p?$",
    "v6e": r"^(tpu)?v6(e|lite)$",
    "v7x": r"^(tpu)*v?7x?$|ironwood",
    "a100-40gb": r"a100(?!0).*40gb",
    "a100": r"a100(?!0)",
    "h100-pcie": r"h100.*pcie",
    "h100": r"h100(?!nvl)",
    "h200": r"(?<!g)h200(?!nvl)",
    "b200": r"(?<!g)b200",
}


def recognise(name: str) -> Hardware | None:
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    return next((HARDWARE[key] for key, pattern in _SPELLINGS.items() if re.search(pattern, plain)), None)


def get_hardware(name: str) -> Hardware:
    hardware = recognise(name)
    if hardware is None:
        raise ConfigError(
            f"--hardware: '{name}' isn't known. Use cpu, {', '.join(HARDWARE)}.{nearest_hint(name, HARDWARE)}"
        )
    return hardware


def peak_flops(device_name: str, precision: str) -> float | None:
    """The peak rate of one device, or None for a device that isn't in the table."""
    hardware = recognise(device_name)
    return hardware.peak_flops(precision) if hardware else None
