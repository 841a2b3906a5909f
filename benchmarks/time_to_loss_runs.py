"""The training runs of `time_to_loss.py`: what they are, and how they are timed."""

import argparse
import contextlib
import dataclasses
import io
import json
import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from composer.core import Callback, State
from composer.loggers import Logger

from foundry_ext import apply_to_train_specs, train

OPTIMIZERS: dict[tuple[str, str], dict[str, Any]] = {
    ("llama", "adamw"): {"name": "decoupled_adamw", "weight_decay": 0.0},
    ("llama", "muon"): {"name": "muon"},
    ("t5", "adamw"): {"name": "adamw_scaled", "eps": 1e-8},
    ("t5", "muon"): {"name": "muon", "scale_parameter": True},
}
# Besides `lr`, these groups have rates of their own.
GROUPS = {"embedding": "shared|embed_tokens|lm_head", "norms": "norm", "positions": "relative_attention_bias"}
ROWS = {"llama": 16, "t5": 64}  # of 128 tokens. A T5's row has 29 targets, so both get about 2,000 a step.


@dataclass(frozen=True)
class Trial:
    family: str
    side: str
    width: int
    steps: int
    seed: int
    settings: dict[str, float]


@dataclass(frozen=True)
class Result:
    loss: float
    seconds: float
    parameters: int


def model_section(family: str, width: int, layers: int) -> dict[str, Any]:
    heads = width // 16
    if family == "t5":
        sizes = {"d_model": width, "d_ff": 3 * width, "num_heads": heads, "num_layers": layers}
        return {"name": "hf_t5", "flavor": "debug", "config_overrides": sizes, "mimetic_init": True}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    return {"name": "hf_llama", "flavor": "debug", "config_overrides": sizes}


def optimizer_section(trial: Trial) -> dict[str, Any]:
    settings = trial.settings
    betas = [1 - 1 / settings[name] for name in ("memory", "square_memory")]
    groups = [{"param_str_match": GROUPS[name], "lr": lr} for name, lr in settings.items() if name in GROUPS]
    section = {"lr": settings["lr"], "betas": betas, "param_groups": groups}
    if trial.side == "muon":  # Nesterov's momentum then weighs the newest gradient as AdamW does.
        section["momentum"] = betas[0] ** 0.5
    return OPTIMIZERS[trial.family, trial.side] | section


def run_config(trial: Trial, args: argparse.Namespace, run_dir: str) -> dict[str, Any]:
    return {
        "run_dir": run_dir,
        "device": "cpu",
        "seed": trial.seed,
        "max_seq_len": 128,
        "global_train_batch_size": args.batch or ROWS[trial.family],
        "max_duration": f"{trial.steps}ba",
        "eval_interval": "1dur",
        "save_interval": "0ba",
        "model": model_section(trial.family, trial.width, args.layers),
        "tokenizer": {"name": args.tokenizer},
        "train_loader": {
            "name": "text_denoising" if trial.family == "t5" else "text",
            "dataset": {"path": args.text, "eval_fraction": args.eval_fraction},
        },
        "optimizer": optimizer_section(trial),
        "scheduler": {"name": "wsd", "t_warmup": f"{trial.settings['warmup']:g}ba", "t_decay": "0.5dur"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
    }


class StepClock(Callback):
    """Wall time in training steps, loading included. With `turns`, each step waits to be called."""

    def __init__(self, turns: Connection | None) -> None:
        self.seconds, self._turns = 0.0, turns

    def fit_start(self, state: State, logger: Logger) -> None:
        self._wait()

    def batch_end(self, state: State, logger: Logger) -> None:
        self.seconds += time.perf_counter() - self._start
        self._wait()

    def _wait(self) -> None:
        if self._turns:
            self._turns.send(None)
            self._turns.recv()
        self._start = time.perf_counter()


def run(trial: Trial, args: argparse.Namespace, turns: Connection | None = None) -> Result:
    torch.set_num_threads(1)
    clock = StepClock(turns)
    apply_to_train_specs(lambda spec: dataclasses.replace(spec, build_metrics_processor_fn=lambda _: clock))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = train(run_config(trial, args, folder))
        trainer.close()
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    return Result(last["eval_cross_entropy"], clock.seconds, trainer.state.model.n_total_params)


def run_in_turns(trials: list[Trial], args: argparse.Namespace) -> list[Result]:
    """One step at a time and at an even pace, so that a slow spell of the machine costs all alike."""
    context, lines = multiprocessing.get_context("spawn"), []
    for trial in trials:
        ours, theirs = context.Pipe()
        context.Process(target=_take_turns, args=(trial, args, theirs)).start()
        theirs.close()  # so that reading fails if the process does
        lines.append(ours)
    for line in lines:
        line.recv()
    steps = [(step / trial.steps, side) for side, trial in enumerate(trials) for step in range(trial.steps)]
    for _, side in sorted(steps):
        lines[side].send(None)
        lines[side].recv()
    for line in lines:
        line.send(None)
    return [line.recv() for line in lines]


def _take_turns(trial: Trial, args: argparse.Namespace, turns: Connection) -> None:
    run(dataclasses.replace(trial, steps=10), args)  # A process's first steps also load its kernels.
    turns.send(run(trial, args, turns))
