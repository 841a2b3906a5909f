"""Compare the memory that `foundry-ext check` predicts with the peak of real CPU runs.

    python benchmarks/planner_memory.py [CASE ...]

Each case trains for three steps through the command line. Measured is the largest resident set of any rank,
from start to exit, so it includes the checkpoint and the export. The last column leaves what Python and the
libraries take out of both sides. The tokenizer is downloaded on first use.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from foundry_ext.commands.check.command import choose_hardware
from foundry_ext.commands.check.plan import make_plan
from foundry_ext.config import load_config
from foundry_ext.config.hardware import Devices


def _decoder(name: str, width: int, mlp: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "vocab_size": vocabulary,
    }
    return {"name": name, "flavor": "debug", "config_overrides": sizes}


T5 = {"name": "hf_t5", "flavor": "v1_1-small"}
LLAMA = _decoder("hf_llama", 512, 1536, 8, 8, 49152)
GEMMA = _decoder("hf_gemma", 256, 1024, 4, 4, 256000)
LORA = {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "r": 16, "target_modules": ["q", "v"]}

# Each case's ranks, model and overrides.
CASES: dict[str, tuple[int, dict[str, Any], str]] = {
    "t5": (1, T5, "global_train_batch_size=4"),
    "t5-adafactor-saving": (1, T5, "optimizer.name=adafactor save_interval=1ba"),
    "t5-lora": (1, {**T5, "peft_config": LORA}, "global_train_batch_size=4"),
    "llama": (1, LLAMA, "max_seq_len=1024"),
    "llama-recompute": (1, LLAMA, "activation_checkpointing=true device_train_microbatch_size=1"),
    "gemma": (1, GEMMA, ""),
    "llama-shard-2": (2, LLAMA, "max_seq_len=1024"),
    "llama-tensor-2": (2, LLAMA, "parallelism.tensor=2"),
    "llama-pipeline-2": (2, LLAMA, "parallelism.pipeline=2"),
}


def write_config(model: dict[str, Any], folder: Path) -> Path:
    config = {
        "run_dir": str(folder / "run"),
        "device": "cpu",
        "model": {**model, "init_device": "meta"},
        "tokenizer": {"name": "google-t5/t5-small"},
        "train_loader": {
            "name": "text_denoising" if model["name"] == "hf_t5" else "text",
            "dataset": {"path": "builtin:python-docs", "eval_fraction": 0},
        },
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-4},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "max_seq_len": 512,
        "max_duration": "3ba",
        "global_train_batch_size": 2,
    }
    file = folder / "run.yaml"
    file.write_text(yaml.safe_dump(config))
    return file


def peak_bytes(ranks: int, file: Path, overrides: list[str]) -> int:
    launcher = ["-m", "composer", "-n", str(ranks)] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "foundry_ext", "train", str(file), *overrides]
    log = file.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text())
    return usage.ru_maxrss * 1024


def main() -> None:
    print(f"{'case':<22}{'estimate':>10}{'measured':>10}{'error':>8}{'without libraries':>19}")
    libraries = 0
    for name in sys.argv[1:] or CASES:
        ranks, model, overrides = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            file = write_config(model, Path(folder))
            config = load_config(file, overrides.split())
            plan = make_plan(config, choose_hardware("cpu"), Devices("cpu", ranks, has_bf16=False))
            libraries = libraries or plan.process_bytes  # as in a fresh `check`; this process grows
            estimate = sum(dataclasses.replace(plan, process_bytes=libraries).memory.values())
            measured = peak_bytes(ranks, file, overrides.split())
        print(
            f"{name:<22}{estimate / 2**30:>6.2f} GiB{measured / 2**30:>6.2f} GiB"
            f"{estimate / measured - 1:>+8.0%}{(estimate - libraries) / (measured - libraries) - 1:>+19.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
