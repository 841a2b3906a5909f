"""`foundry-ext check`: plan a run and print the plan."""

import math
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from foundry_ext import quantities
from foundry_ext.commands.check.tpu.command import compiled_rows, start_tracing
from foundry_ext.commands.terminal import printable
from foundry_ext.config import RunConfig
from foundry_ext.config.environment import check_code_paths, check_data_paths
from foundry_ext.config.hardware import DEVICE_TYPES, Devices, Hardware, get_hardware
from foundry_ext.config.layout import Layout
from foundry_ext.config.placement import place_run
from foundry_ext.config.problems import Problems
from foundry_ext.config.values import split_time
from foundry_ext.errors import ConfigError

if TYPE_CHECKING:
    from foundry_ext.commands.check.plan import Plan

_HARDWARE_FOR_DEVICE = {"gpu": "h100", "tpu": "v5e"}
_EXAMPLE_CHARACTERS = 300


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

    from foundry_ext.commands.check.plan import make_plan  # loads torch, so only after the checks above

    plan = make_plan(config, hardware, planned)
    rows = {**_work(plan), **_memory(plan), **_time(plan), **_example(plan)}
    fits = plan.fits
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
    sizes = [getattr(config.parallelism, axis) for axis in asdict(Layout())]
    fixed = math.prod(size for size in sizes if size > 0)
    count = count or (math.lcm(fixed, hardware.per_host) if -1 in sizes else fixed)
    if hardware.device_type != "cpu":
        return Devices(hardware.device_type, count, has_bf16=True)
    # A CPU plays XLA's devices when the config asks for them.
    return Devices("xla" if config.device == "xla" else "cpu", count, has_bf16=False)


def _work(plan: "Plan") -> dict[str, str]:
    model, run, rows = plan.model, plan.settings, plan.config.global_train_batch_size
    trained = f", {model.trained_parameters:,} trained" if model.trained_parameters < model.parameters else ""
    targets = f" → {model.target_len}" if model.is_encoder_decoder else ""
    tokens, flops = rows * model.tokens_per_row, rows * model.flops_per_row
    steps = plan.steps
    every = {0: "", 1: ", recomputing every block"}.get(
        run.recompute_every, f", recomputing one block in {run.recompute_every}"
    )
    every = ", recomputing selectively" if run.selective else every
    return {
        "Model": model.name,
        "Parameters": f"{model.parameters:,}{trained}",
        "Attention": model.attention,
        "Batch": f"{rows} rows of {model.input_len}{targets} tokens",
        "Tokens": f"{tokens:,} a step"
        + (
            f"; {quantities.count(tokens * steps)} in {steps:,} steps"
            if steps
            else f", for {_length(plan.config)}"
        ),
        "FLOPs": f"{flops:.3g} a step" + (f"; {flops * steps:.3g} in all" if steps else ""),
        "Hardware": f"{run.layout.devices} × {plan.hardware.label}, {plan.precision}",
        "Layout": f"{run.layout}; {run.microbatches} × {run.rows} rows on each device{every}",
    }


def _length(config: RunConfig) -> str:
    amount, unit = split_time(config.max_duration)
    return f"{amount:g} × the data" if unit == "ep" else str(config.max_duration)


def _memory(plan: "Plan") -> dict[str, str]:
    parts = plan.memory
    lines = [f"{quantities.memory(sum(parts.values()))} of {quantities.memory(plan.capacity)} on each device"]
    lines += [f"{quantities.memory(size):>11}  {name}" for name, size in parts.items()]
    return {"Memory": "\n".join(lines), "Fits": "yes" if plan.fits else f"no. {_suggestion(plan)}"}


def _suggestion(plan: "Plan") -> str:
    other = plan.alternative()
    if other is None and plan.hardware.device_type == "cpu":
        return "No layout fits this machine. To plan for another, give --hardware and --devices."
    if other is None:
        return "No layout fits. Lower max_seq_len, or raise global_train_batch_size to use more devices."
    now, then = plan.settings, other.settings
    written = plan.config.parallelism
    words = [f"--devices {then.layout.devices}"]
    words += [
        f"parallelism.{axis}={size}"
        for axis, size in asdict(then.layout).items()
        if getattr(written, axis) != size and (axis, written.shard) != ("shard", -1)
    ]
    if then.reshard_after_forward != now.reshard_after_forward:
        words.append("parallelism.reshard_after_forward=true")
    if then.recompute_every != now.recompute_every:
        words.append("activation_checkpointing=true")
    words.append(f"device_train_microbatch_size={then.rows}")
    return f"This does, at {quantities.memory(sum(other.memory.values()))}:\n{' '.join(words)}"


def _time(plan: "Plan") -> dict[str, str]:
    from foundry_ext.commands.check.plan import cpu_flop_rate
    from foundry_ext.commands.check.saving import saving_rows

    hardware = plan.hardware
    if hardware.device_type == "cpu":
        peak, kind = cpu_flop_rate(), "measured"
    else:
        one = hardware.peak_flops(plan.precision) or hardware.half_precision_flops
        peak, kind = one * plan.settings.layout.devices, "peak"
    share = DEVICE_TYPES[hardware.device_type].utilisation
    seconds = plan.config.global_train_batch_size * plan.model.flops_per_row / (peak * share)
    total = f"{quantities.duration(seconds * plan.steps)}: " if plan.steps else ""
    return {
        "Time": f"{total}{seconds:.3g} s a step, at {share:.0%} of the {kind} {quantities.flop_rate(peak)}",
        **saving_rows(plan, seconds),
    }


def _example(plan: "Plan") -> dict[str, str]:
    from foundry_ext.commands.check.preview import decoded_example
    from foundry_ext.commands.check.streams import stream_lines

    config, model = plan.config, plan.model
    if model.tokenizer is None:
        return {"Example": "none, without the tokenizer"}
    try:
        problems = Problems(config.origins)
        check_data_paths(config, problems)
        problems.raise_if_any()
    except ConfigError as error:
        return {"Example": f"none: the run will need its data. {error}"}
    example = decoded_example(
        config.train_loader,
        model.tokenizer,
        is_encoder_decoder=model.is_encoder_decoder,
        max_seq_len=config.max_seq_len,
    )
    if example is None:
        return {"Example": "none: the data isn't on this machine, or is read by one of Foundry's loaders"}
    streams = "\n".join(stream_lines(config, model.tokenizer, model.is_encoder_decoder))
    return ({"Data": streams} if streams else {}) | {
        f"Example {part}": textwrap.fill(textwrap.shorten(text, _EXAMPLE_CHARACTERS, placeholder=" ..."), 90)
        for part, text in example.items()
    }
