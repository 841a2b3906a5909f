"""Kill a run with SIGKILL again and again, restart it each time, and compare it with an unbroken run.

docs/checkpoints.md has the command and the result. Each restart is a fresh process, forked from this one
so that it needn't import the libraries again.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import foundry_ext.training.fit  # noqa: F401  # imported once, for every restart
from foundry_ext import train
from foundry_ext.config import load_config

YAML = Path(__file__).parents[1] / "yamls" / "t5_tpu.yaml"
SAVE_EVERY = 2
SETTINGS = [
    "device=cpu",
    "variables.width=64",
    "variables.seq_len=64",
    "variables.batch=4",
    "model.config_overrides.dropout_rate=0.1",
    "train_loader.dataset.epoch_size=100",
    "train_loader.num_workers=1",
    "eval_interval=20ba",
    "eval_subset_num_batches=2",
    f"save_interval={SAVE_EVERY}ba",
    "save_num_checkpoints_to_keep=1",  # the harshest setting: there is never a spare
]


class Attempt:
    """One start of the training command, in a process group of its own."""

    def __init__(self, run_dir: Path, overrides: list[str]) -> None:
        self.log = run_dir.with_suffix(".log")
        self._overrides = [*overrides, f"run_dir={run_dir}"]
        self.process: Any = multiprocessing.get_context("fork").Process(target=self._train)
        self.process.start()
        os.setpgid(self.process.pid, self.process.pid)

    def _train(self) -> None:
        with self.log.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        train(load_config(YAML, self._overrides))

    def wait_until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            if not self.process.is_alive():
                sys.exit(f"The run ended before it could be killed:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.002)

    def kill(self) -> None:
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    def finish(self) -> None:
        self.process.join()
        if self.process.exitcode:
            sys.exit(f"The run failed:\n{self.log.read_text()[-3000:]}")


def curve(run_dir: Path) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [
        {key: value for key, value in json.loads(line).items() if key != "step_seconds"} for line in lines
    ]


def last_step(run_dir: Path) -> int:
    return max((record["step"] for record in curve(run_dir)), default=0)


def saves_under_way(run_dir: Path) -> set[Path]:
    return set(run_dir.glob("checkpoints/*.partial-*"))


def kill_once(run_dir: Path, overrides: list[str], rng: random.Random) -> str:
    """Start the run, kill it at a random moment, and return what it was doing."""
    moment = rng.choices(["start", "step", "save"], weights=[1, 2, 3])[0]
    target, delay = last_step(run_dir) + rng.randint(1, 2 * SAVE_EVERY), rng.random()
    step_before, left_over = last_step(run_dir), saves_under_way(run_dir)
    attempt = Attempt(run_dir, overrides)
    try:
        if moment == "start":
            time.sleep(2 * delay)
        else:
            attempt.wait_until(lambda: last_step(run_dir) >= target)
            if moment == "save":
                attempt.wait_until(lambda: saves_under_way(run_dir) - left_over)
            time.sleep(0.2 * delay)
    finally:
        attempt.kill()
    if saves_under_way(run_dir) - left_over:
        return "during a save"
    return "between saves" if last_step(run_dir) > step_before else "while starting"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", help="such as device=xla")
    args = parser.parse_args()
    steps = 4 * args.kills + 10
    overrides = [*SETTINGS, f"variables.steps={steps}ba", *args.overrides]
    rng, moments = random.Random(args.seed), Counter[str]()

    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        Attempt(unbroken, [*overrides, "save_interval=1dur"]).finish()
        for number in range(1, args.kills + 1):
            moments[moment := kill_once(killed, overrides, rng)] += 1
            print(f"kill {number}: after step {last_step(killed)}, {moment}", flush=True)
        Attempt(killed, overrides).finish()

        weights = [(run / "hf" / "model.safetensors").read_bytes() for run in (killed, unbroken)]
        kept = sorted(path.name for path in killed.glob("checkpoints/ep*"))
        checks = {
            f"the same {len(curve(unbroken))} lines of metrics": curve(killed) == curve(unbroken),
            "the same weights, bit for bit": weights[0] == weights[1],
            "no checkpoint found damaged": "damaged" not in killed.with_suffix(".log").read_text(),
            f"one checkpoint left: {', '.join(kept)}": len(kept) == 1,
        }
    print(f"{args.kills} kills in {steps} steps:", ", ".join(f"{n} {when}" for when, n in moments.items()))
    for claim, holds in checks.items():
        print("yes" if holds else "NO ", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
