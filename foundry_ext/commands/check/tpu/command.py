"""Compile a run for a TPU, and put the compiler's figures into rows."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from foundry_ext import quantities
from foundry_ext.commands.check.tpu.compiler import compile_in_child
from foundry_ext.commands.check.tpu.costs import Costs, read_costs
from foundry_ext.config import RunConfig
from foundry_ext.config.hardware import HARDWARE, Devices, Hardware
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.xla.topology import slice_shape

if TYPE_CHECKING:
    from foundry_ext.commands.check.plan import Plan

_CYCLES_PER_SECOND = {"v4": 1.05e9, "v5e": 1.5e9, "v5p": 1.75e9, "v6e": 1.75e9}
_KERNEL_UTILISATION = 0.5  # assumed: a softmax keeps the matrix unit waiting
_RESERVED_BYTES = 2**28  # for the TPU's runtime
_COSTLIEST = 10


def start_tracing(config: RunConfig, hardware: Hardware, devices: Devices, keep: Path | None) -> None:
    """Refuse what can't be compiled, and start XLA, which has to come before any backward pass."""
    slice_shape(_generation(hardware), devices.count)
    if missing := [name for name in ("torch_xla", "jax", "libtpu") if not importlib.util.find_spec(name)]:
        raise ConfigError(f"--compile needs {', '.join(missing)}: python -m foundry_ext.install tpu-compile")
    if keep is not None:
        try:
            keep.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--keep: can't make the folder {keep}: {error.strerror}.") from None
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices.count))
    from foundry_ext.parallel.xla.runtime import start_spmd

    if start_spmd(config.parallelism) != devices.count:
        raise ConfigError("XLA has already started with other devices. Run --compile in a new process.")


def compiled_rows(plan: "Plan", devices: Devices, keep: Path | None) -> tuple[dict[str, str], bool]:
    """What to print, and whether the run fits."""
    from foundry_ext.commands.check.tpu.tracing import trace_programs  # needs `start_tracing` first

    generation, layout = _generation(plan.hardware), plan.placement.layout
    with tempfile.TemporaryDirectory() as folder:
        _show("Tracing the programs")
        programs = {program.path: program for program in trace_programs(plan, devices, Path(folder))}
        _show(f"Compiling them for {generation}:{slice_shape(generation, layout.devices)}")
        memory, costs, start = {}, {}, time.monotonic()
        mesh_shape = (layout.replicate, layout.shard, layout.tensor)
        with contextlib.closing(compile_in_child(generation, mesh_shape, list(programs))) as compiled:
            for path in compiled:
                _show(f"  {path.stem}: done after {quantities.duration(time.monotonic() - start)}")
                memory[path] = json.loads(path.with_suffix(".json").read_text())
                if refusal := memory[path].get("refusal"):
                    # Its first line gives the sizes, and pages of allocations follow.
                    gist = re.sub(r"^.*?(?=Ran out of memory)", "", refusal.splitlines()[0])
                    return {"Fits": f"no. The compiler refuses the {path.stem}: {gist}"}, False
                costs[path] = read_costs(path.with_suffix(".txt").read_text())
                if keep is not None:
                    shutil.copy(path.with_suffix(".txt"), keep)

    cycles_per_flop = _CYCLES_PER_SECOND[generation] / plan.hardware.half_precision_flops
    passes = 6 if plan.placement.precision == "fp32" else 1  # of the matrix unit, which multiplies in bf16
    lines, peak, step = [], 0, Costs()
    for path, program in programs.items():
        for kernel, flops in program.kernel_flops.items():
            costs[path].cycles[kernel] += round(flops * passes * cycles_per_flop / _KERNEL_UTILISATION)
        sizes = memory[path]
        held = sizes["argument"] + sizes["output"] - sizes["alias"] + program.idle_bytes
        peak = max(peak, total := held + sizes["temp"] + sizes["generated_code"])
        lines.append(
            f"{path.stem:<10}  {costs[path].cycles.total() / 1e6:8.1f}M cycles  "
            f"{quantities.memory(total):>9}, of which {quantities.memory(sizes['temp'])} temporaries"
        )
        step.add(costs[path], program.runs_per_step)
    tracing = sum(program.tracing_seconds * program.runs_per_step for program in programs.values())
    fits = peak + _RESERVED_BYTES <= plan.hardware.memory
    return {
        "Compiled": "\n".join(lines),
        "Fits": f"{'yes' if fits else 'no'}: {quantities.memory(peak)} of "
        f"{quantities.memory(plan.hardware.memory)} on each chip, by the compiler",
        **_step_rows(plan, step, _CYCLES_PER_SECOND[generation]),
        "Host": f"{tracing:.3g} s on this machine to trace a step, which a replayed step is spared",
    }, fits


def _generation(hardware: Hardware) -> str:
    for name in _CYCLES_PER_SECOND:
        if HARDWARE[name] == hardware:
            return name
    raise ConfigError(f"--compile is for TPUs. Give --hardware {', '.join(_CYCLES_PER_SECOND)}.")


def _step_rows(plan: "Plan", step: Costs, cycles_per_second: float) -> dict[str, str]:
    cycles = step.cycles.total()
    seconds = cycles / cycles_per_second
    peak = plan.hardware.half_precision_flops * plan.placement.layout.devices
    share = plan.config.global_train_batch_size * plan.model.flops_per_row / (seconds * peak)
    whole_run = f"{quantities.duration(seconds * plan.steps)}: " if plan.steps else ""
    loops = f", and the trips of {step.uncounted_loops} loops" if step.uncounted_loops else ""
    return {
        "Collectives": "\n".join(
            f"{count:>6} {kind}, {quantities.memory(step.collective_bytes[kind])} a step"
            for kind, count in step.collectives.most_common()
        )
        or "none",
        "Time": f"{whole_run}{seconds:.3g} s a step, {share:.0%} of peak, by the compiler's estimates.\n"
        f"Attention kernels count at {_KERNEL_UTILISATION:.0%} of peak.\n"
        f"Left out: waiting for collectives and for the host{loops}.",
        "Costliest": "\n".join(
            f"{n / cycles:6.1%} {name}" for name, n in step.cycles.most_common(_COSTLIEST)
        ),
    }


def _show(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
