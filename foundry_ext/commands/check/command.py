"""`foundry-ext check`: plan a run and print the plan."""

import math
from dataclasses import asdict
from pathlib import Path

import psutil

from foundry_ext.commands.check.tpu.command import compiled_rows, start_tracing
from foundry_ext.commands.terminal import printable
from foundry_ext.config import RunConfig
from foundry_ext.config.environment import check_code_paths
from foundry_ext.config.hardware import Devices, Hardware, get_hardware
from foundry_ext.config.layout import Layout
from foundry_ext.config.placement import place_run
from foundry_ext.config.problems import Problems
from foundry_ext.errors import ConfigError

_HARDWARE_FOR_DEVICE = {"gpu": "h100", "tpu": "v5e"}


def check(
    config: RunConfig,
    devices: int | None = None,
    hardware_name: str | None = None,
    *,
    compiles: bool = False,
    keep: Path | None = None,
) -> bool:
    """Print the plan, and return whether the run fits."""
    if keep is not None and not compiles:
        raise ConfigError("--keep saves the programs that --compile makes. Add --compile.")
    hardware = choose_hardware(hardware_name or _HARDWARE_FOR_DEVICE.get(config.device, "cpu"))
    if devices is not None and devices < 1:
        raise ConfigError(f"--devices is {devices}. Give 1 or more.")
    planned = planned_devices(config, hardware, devices)
    place_run(config, planned)  # finds mistakes before torch is imported
    problems = Problems(config.origins)
    check_code_paths(config, problems)
    problems.raise_if_any()
    if compiles:
        start_tracing(config, hardware, planned, keep)

    # These load torch, so they come after the checks above.
    from foundry_ext.commands.check.plan import make_plan
    from foundry_ext.commands.check.rows import plan_rows

    plan = make_plan(config, hardware, planned)
    rows, fits = plan_rows(plan), plan.fits
    if compiles:
        compiled, fits = compiled_rows(plan, planned, keep)
        rows = {name: text for name, text in rows.items() if name not in compiled} | compiled
    width = max(map(len, rows)) + 2
    for name, text in rows.items():
        print(f"{name:<{width}}" + printable(text).replace("\n", "\n" + " " * width))
    return fits


def choose_hardware(name: str) -> Hardware:
    if name.lower() == "cpu":
        return Hardware("this machine's CPU", "cpu", psutil.virtual_memory().total, 0.0, None, per_host=1)
    return get_hardware(name)


def planned_devices(config: RunConfig, hardware: Hardware, count: int | None = None) -> Devices:
    """By default, as many as the layout asks for, or whole hosts where it takes the remaining devices."""
    sizes = list(config.parallelism.model_dump(include=set(asdict(Layout()))).values())
    fixed = math.prod(size for size in sizes if size > 0)
    count = count or (math.lcm(fixed, hardware.per_host) if -1 in sizes else fixed)
    if hardware.device_type != "cpu":
        return Devices(hardware.device_type, count, has_bf16=True)
    # A CPU plays XLA's devices when the config asks for them.
    return Devices("xla" if config.device == "xla" else "cpu", count, has_bf16=False)
