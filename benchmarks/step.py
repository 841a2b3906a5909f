"""Time whole training steps on the CPU: stock Foundry, tuned transformers, and ours eager and compiled.

    python benchmarks/step.py [--work t5 llama gemma] [--rounds 5] [--against CHECKOUT] [--cold] [--profile]

Each side is a process of its own under Composer's launcher. They start from the same weights, read the
same batches and take turns step by step, so that a slow spell of the machine falls on all alike. The exit
status is 1 if their losses differ. Needs Linux and about 16 GB of memory.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml
from step_turns import SOCKET_VARIABLE
from step_workloads import WORKLOADS

from foundry_ext.ops.cpu import tuned_cpu

HERE = Path(__file__).resolve().parent
SIDES = {
    "stock": [HERE / "step_rivals.py", "stock"],
    "transformers": [HERE / "step_rivals.py", "transformers"],
    "eager": [HERE.parent / "scripts" / "train.py"],
    "compiled": [HERE.parent / "scripts" / "train.py"],
}
WARM_UP = 3  # steps; the first compiles, and the heap takes about three to reach its size
LOSS_TOLERANCE = 1e-3  # relative, at every step
MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")


class Side:
    """A training process that takes a step whenever it is told to."""

    def __init__(self, name: str, config: dict[str, Any], folder: Path, options: argparse.Namespace) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        self.steps: list[dict[str, Any]] = []
        self.line: Any = None
        if name in ("eager", "compiled", "checkout"):
            config = {**config, "device": "cpu", "run_dir": str(folder / name)}
        if name == "compiled":
            config["compile_config"] = {}
        config_path, address = folder / f"{name}.yaml", str(folder / f"{name}.socket")
        config_path.write_text(yaml.safe_dump(config))
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(address)
        self.listener.listen()
        self.listener.settimeout(1)
        environment = {**os.environ, SOCKET_VARIABLE: address, "CUDA_VISIBLE_DEVICES": ""}
        if options.cold:
            environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"{name}-cache")
        program = SIDES.get(name) or [options.against.resolve() / "scripts" / "train.py"]
        if name == "checkout":
            environment["PYTHONPATH"] = str(options.against.resolve())
        python = other_python(options) if name in ("checkout", "stock") else Path(sys.executable)
        launcher = [python.with_name("composer"), "-n", "1"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*launcher, *program, config_path], env=environment, cwd=folder, stdout=log, stderr=log
            )

    def wait_until_ready(self) -> None:
        while self.line is None:
            try:
                with self.listener.accept()[0] as connection:
                    self.line = connection.makefile("rw")
            except TimeoutError:
                if self.process.poll() is not None:
                    raise self._failure() from None

    def step(self, order: str = "step") -> dict[str, Any]:
        print(order, file=self.line, flush=True)
        if not (report := self.line.readline()):
            self.process.wait()
            raise self._failure()
        return json.loads(report)

    def close(self) -> None:
        """A side leaves when its line is closed; one that is still starting has to be told."""
        self.listener.close()
        if self.line is None:
            self.process.terminate()
        else:
            self.line.close()

    def _failure(self) -> SystemExit:
        return SystemExit(f"The {self.name} side stopped:\n{self.log.read_text()[-4000:]}")


def other_python(options: argparse.Namespace) -> Path:
    """That of the other checkout, which may have older libraries."""
    own = options.against and options.against.resolve() / ".venv/bin/python"
    return own if own and own.exists() else Path(sys.executable)


def matmul_rate() -> float:
    """FLOP/s of a large fp32 matmul, averaged over three."""
    left, right, result = (torch.randn(2048, 2048) for _ in range(3))
    torch.mm(left, right, out=result)
    started = time.perf_counter()
    for _ in range(3):
        torch.mm(left, right, out=result)
    return 3 * 2 * 2048**3 / (time.perf_counter() - started)


def measure(work: str, options: argparse.Namespace) -> dict[str, Any]:
    workload = WORKLOADS[work]
    steps = WARM_UP + options.rounds + 2  # one to profile, and one never taken so that no side saves
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        # Newer libraries read older files, and not the reverse.
        writer = [other_python(options), HERE / "step_workloads.py", work, folder / "model", str(steps)]
        subprocess.run(writer, check=True)
        config = workload.run_config(folder / "model", steps)
        sides = []
        for name in options.sides + (["checkout"] if options.against else []):
            sides.append(side := Side(name, config, folder, options))
            stack.callback(side.process.wait)
            stack.callback(side.close)
        for side in sides:
            side.wait_until_ready()
        rates, torch_rates = [], []
        for turn in range(WARM_UP + options.rounds):
            for side in sides[turn % len(sides) :] + sides[: turn % len(sides)]:
                side.steps.append(side.step())
                print(f"{side.name} step {turn + 1}: {side.steps[-1]['seconds']:.2f} s", file=sys.stderr)
            torch_rates.append(matmul_rate())
            with tuned_cpu():
                rates.append(matmul_rate())
        profiled = [side for side in sides if options.profile and side.name in ("eager", "compiled")]
        return {
            "flops": workload.flops(),
            "product_rates": rates,
            "torch_product_rates": torch_rates,
            "steps": {side.name: side.steps for side in sides},
            "profiles": {side.name: side.step("profile") for side in profiled},
        }


def print_table(name: str, result: dict[str, Any]) -> bool:
    """Returns whether every side had the first side's losses."""
    rate, flops = median(result["product_rates"]), result["flops"]
    slowest, fastest = min(result["product_rates"]) / 1e9, max(result["product_rates"]) / 1e9
    print(f"\n{name}: {flops / 1e9:.0f} GFLOP a step; matmuls run at {rate / 1e9:.0f} GFLOP/s", end="")
    print(f" ({slowest:.0f}-{fastest:.0f}), so the limit is {flops / rate:.2f} s.", end="")
    print(f" torch's own run at {median(result['torch_product_rates']) / 1e9:.0f}.\n")
    print(
        "| Side | Step, s (range) | Speed-up | Share of matmul rate | Peak GB | Memory | In the kernel "
        "| First step's extra, s | Graphs | Last loss | Largest loss difference |"
    )
    print("|---" * 11 + "|")
    baseline = next(iter(result["steps"].values()))
    agree = True
    for side, steps in result["steps"].items():
        times = [step["seconds"] for step in steps[WARM_UP:]]
        seconds, last = median(times), steps[-1]
        speed_up = median(step["seconds"] for step in baseline[WARM_UP:]) / seconds
        kernel = median(
            s["kernel_seconds"] / (s["kernel_seconds"] + s["user_seconds"]) for s in steps[WARM_UP:]
        )
        differences = [abs(a["loss"] / b["loss"] - 1) for a, b in zip(steps, baseline, strict=True)]
        agree &= all(difference <= LOSS_TOLERANCE for difference in differences)
        later_graphs = last["graphs"] - steps[0]["graphs"]
        print(
            f"| {side} | {seconds:.2f} ({min(times):.2f}-{max(times):.2f}) | {speed_up:.2f}× "
            f"| {flops / seconds / rate:.0%} | {last['peak_bytes'] / 1e9:.2f} "
            f"| {last['peak_bytes'] / baseline[-1]['peak_bytes']:.2f} | {kernel:.0%} "
            f"| {steps[0]['seconds'] - seconds:.1f} "
            f"| {steps[0]['graphs']}{f' + {later_graphs} later' if later_graphs else ''} "
            f"| {last['loss']:.5f} | {max(differences):.0e} |"
        )
    for side, step in result["profiles"].items():
        operators = dict(step["operators"])
        matmuls = sum(operators.pop(f"aten::{operator}", 0) for operator in MATMULS)
        largest = sorted(operators.items(), key=lambda item: -item[1])[:10]
        shares = [f"{key} {value / step['seconds']:.1%}" for key, value in largest]
        print(f"\n{side} profile: matmuls {matmuls / step['seconds']:.0%}, {', '.join(shares)}")
    sys.stdout.flush()
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=["t5", "llama", "gemma"])
    sides = ["transformers", "eager", "compiled"]
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=sides, help="the first is the base")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each side, after the warm-up")
    parser.add_argument("--against", type=Path, help="add another checkout, uncompiled, in its own .venv")
    parser.add_argument("--cold", action="store_true", help="start from empty compile caches")
    parser.add_argument("--profile", action="store_true", help="profile one more step of our sides")
    parser.add_argument("--json", type=Path, help="write every measurement to this file")
    options = parser.parse_args()
    if options.rounds < 1 or len(set(options.sides)) < len(options.sides):
        parser.error("give at least one round, and each side once")
    if "stock" in options.sides and not options.against:
        parser.error(
            "stock Foundry loads weights only under transformers 4: give --against a checkout of 0.1.0"
        )
    results, agreements = {}, []
    for name in options.work:
        results[name] = measure(name, options)
        agreements.append(print_table(name, results[name]))
        if options.json:
            options.json.write_text(json.dumps({"version": 1, "work": results}, indent=1))
    if not all(agreements):
        sys.exit(
            f"The sides' losses differ by more than {LOSS_TOLERANCE:g}, so their times aren't comparable."
        )


if __name__ == "__main__":
    main()
