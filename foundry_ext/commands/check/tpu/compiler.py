"""Compiles traced programs with libtpu, in a process of its own that is kept from the network.

    python -m foundry_ext.commands.check.tpu.compiler GENERATION MESH_SHAPE PROGRAM.pb ...

Beside each program, PROGRAM.donors lists the inputs that it may overwrite. It leaves PROGRAM.txt, the
optimised program, and PROGRAM.json, the memory or the compiler's refusal, and prints each name when done.
"""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from foundry_ext.errors import FoundryExtError
from foundry_ext.parallel.xla import libtpu_init_args
from foundry_ext.parallel.xla.topology import device_order, slice_shape

_NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def without_network() -> list[str]:
    """A prefix for a command, or nothing where this system doesn't allow it."""
    works = (
        shutil.which("unshare")
        and subprocess.run([*_NO_NETWORK, "true"], capture_output=True).returncode == 0
    )
    return _NO_NETWORK if works else []


def compile_in_child(
    generation: str, mesh_shape: Sequence[int], programs: Sequence[Path]
) -> Generator[Path, None, None]:
    """Yields each program once it is compiled."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"} | {
        "TPU_SKIP_MDS_QUERY": "1",  # or libtpu asks a cloud's metadata host which TPU it is on
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # it wants one, but compiles for the topology that is named
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "JAX_PLATFORMS": "cpu",
        "LIBTPU_INIT_ARGS": libtpu_init_args(generation),
    }
    arguments = [generation, ",".join(map(str, mesh_shape)), *map(str, programs)]
    command = [*without_network(), sys.executable, "-m", __name__, *arguments]
    log = programs[0].with_name("compiler.log")
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True) as child,
    ):
        assert child.stdout is not None
        try:
            yield from (Path(line.rstrip("\n")) for line in child.stdout)
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        reason = log.read_text(errors="replace")[-2000:]
        raise FoundryExtError(f"The TPU's compiler ended with status {child.returncode}:\n{reason}")


def _chips(generation: str, mesh_shape: Sequence[int]) -> list[Any]:
    from jax.experimental import topologies

    count = math.prod(mesh_shape)
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if count == 1 else {}
    if generation in ("v4", "v5p"):
        options["chip_config_name"] = "megacore"  # a chip's two cores are one device
    name = f"{generation}:{slice_shape(generation, count)}"
    chips = topologies.get_topology_desc(platform="tpu", topology_name=name, **options).devices
    return [chips[index] for index in device_order([(0, chip.coords) for chip in chips], mesh_shape)]


def _compile(program: Path, chips: list[Any]) -> dict[str, Any]:
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jaxlib.mlir import ir

    text = xla_client._xla.mlir.xla_computation_to_mlir_module(
        xla_client.XlaComputation(program.read_bytes())
    )
    donors = set(json.loads(program.with_suffix(".donors").read_text()))
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        main: Any = ir.SymbolTable(module.operation)["main"]
        # A dump says nothing of donation, without which weights and gradients would be held twice.
        donated = {"jax.buffer_donor": ir.BoolAttr.get(True)}
        known = list(main.arg_attrs) if "arg_attrs" in main.attributes else [[]] * len(main.arguments)
        main.arg_attrs = [
            ir.DictAttr.get(
                {each.name: each.attr for each in attributes} | (donated if index in donors else {})
            )
            for index, attributes in enumerate(known)
        ]
        text = str(module)
    options = compiler.get_compile_options(1, len(chips), np.array([chips]), use_spmd_partitioning=True)
    options.executable_build_options.allow_spmd_sharding_propagation_to_parameters = [True]
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    try:
        executable = chips[0].client.compile(text, options)
    except xla_client.XlaRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"refusal": str(error)}
    program.with_suffix(".txt").write_text(executable.hlo_modules()[0].to_string())
    memory = executable.get_compiled_memory_stats()
    parts = ("argument", "output", "alias", "temp", "generated_code")
    return {part: getattr(memory, f"{part}_size_in_bytes") for part in parts}


if __name__ == "__main__":
    described = _chips(sys.argv[1], [int(size) for size in sys.argv[2].split(",")])
    for path in map(Path, sys.argv[3:]):
        path.with_suffix(".json").write_text(json.dumps(_compile(path, described)))
        print(path, flush=True)
