"""The CPU time that a TPU's host needs to trace a step, beside the time that its chips need to compute it.

    python benchmarks/tpu_host_time.py FILE [key=value ...] [--hardware v5e] [--devices 8]

It traces the run at its full size on XLA's CPU devices, with the TPU's attention kernels and no weights, and
needs no libtpu. Left out: launching the programs, sending the batch, and Composer's loop.
"""

import argparse
import os
import tempfile
from pathlib import Path

from foundry_ext.commands.check.command import planned_devices
from foundry_ext.config import load_config
from foundry_ext.config.hardware import DEVICE_TYPES, get_hardware
from foundry_ext.training.run import importing_libraries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--hardware", default="v5e")
    parser.add_argument("--devices", type=int)
    arguments = parser.parse_args()
    config, hardware = load_config(arguments.file, arguments.overrides), get_hardware(arguments.hardware)
    devices = planned_devices(config, hardware, arguments.devices)
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices.count))
    with importing_libraries(config):
        from foundry_ext.commands.check.plan import make_plan
        from foundry_ext.commands.check.tpu.command import _trace
        from foundry_ext.parallel.xla.runtime import start_spmd

    start_spmd(config.parallelism)
    plan = make_plan(config, hardware, devices)
    with tempfile.TemporaryDirectory() as folder:
        programs = [program for program in _trace(plan, devices, Path(folder)) if program.runs_per_step]
    for program in programs:
        print(f"{program.path.stem:<10}  {program.runs_per_step} × {program.tracing_seconds:.2f} s")
    host = sum(program.runs_per_step * program.tracing_seconds for program in programs)
    share = DEVICE_TYPES[hardware.device_type].utilisation
    rate = share * hardware.half_precision_flops * devices.count
    chips = config.global_train_batch_size * plan.model.flops_per_row / rate
    print(
        f"host {host:.2f} s a step; {devices.count} × {hardware.label} at {share:.0%} of peak {chips:.2f} s"
    )


if __name__ == "__main__":
    main()
