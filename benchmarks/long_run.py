"""Whether a save and a resume cost more late in a long run than early in it.

docs/checkpoints.md has the results. A tiny Llama's run is aged by copying its checkpoint (with hard links)
and by writing lines before those of its metrics.jsonl, and is then continued with a save at every step.
"""

import argparse
import dataclasses
import json
import os
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger

from foundry_ext import apply_to_train_specs, train
from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.checkpoint.storage.manifest import MANIFEST, Manifest

STEPS = 12


class Timer(Callback):
    def __init__(self) -> None:
        self.began = time.process_time()
        self.ends: list[float] = []

    def fit_start(self, state: State, logger: Logger) -> None:
        self.start_up = time.process_time() - self.began
        self.peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def batch_end(self, state: State, logger: Logger) -> None:
        next(each for each in state.callbacks if isinstance(each, Checkpointer)).saver.wait()
        self.ends.append(time.process_time())


def config(run: Path, steps: int) -> dict[str, Any]:
    return {
        "run_dir": str(run),
        "device": "cpu",
        "max_seq_len": 16,
        "global_train_batch_size": 2,
        "max_duration": f"{steps}ba",
        "model": {
            "name": "hf_llama",
            "flavor": "debug",
            "config_overrides": {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1},
        },
        "tokenizer": {"name": "HuggingFaceTB/SmolLM2-135M"},
        "train_loader": {"name": "text", "dataset": {"path": "builtin:python-docs", "eval_fraction": 0}},
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-4},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "1ba"},
        "save_interval": "1ba",
        "log_to_console": False,
    }


def add_checkpoints(run: Path, count: int) -> None:
    source = run / "checkpoints/ep0-ba1"
    manifest = Manifest.parse((source / MANIFEST).read_bytes(), str(source))
    for number in range(count):
        copy = shutil.copytree(source, source.with_name(f"old-{number}"), copy_function=os.link)
        (copy / MANIFEST).unlink()
        (copy / MANIFEST).write_bytes(dataclasses.replace(manifest, name=copy.name).to_bytes())


def add_lines(run: Path, count: int) -> None:
    own = (run / "metrics.jsonl").read_text()
    old = json.dumps({**json.loads(own.partition("\n")[0]), "step": 0}) + "\n"
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(old for _ in range(count))
        file.write(own)


def measure(name: str, run: Path, steps: int) -> None:
    timer = Timer()
    apply_to_train_specs(lambda spec: dataclasses.replace(spec, build_metrics_processor_fn=lambda _: timer))
    train(config(run, steps))
    step = statistics.median(
        after - before for before, after in zip(timer.ends, timer.ends[1:], strict=False)
    )
    print(
        f"{name:20} start-up {timer.start_up:.2f} s, peak {timer.peak_megabytes:.0f} MB; a step and its save "
        f"{step:.3f} s; after the last step {time.process_time() - timer.ends[-1]:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=3000)
    parser.add_argument("--lines", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        train(config(run, 2))
        measure("a young run", run, 2 + STEPS)
        add_checkpoints(run, args.checkpoints)
        measure(f"{args.checkpoints:,} checkpoints", run, 2 + 2 * STEPS)
        for old in run.glob("checkpoints/old-*"):
            shutil.rmtree(old)
        add_lines(run, args.lines)
        measure(f"{args.lines:,} lines", run, 2 + 3 * STEPS)


if __name__ == "__main__":
    main()
