"""How much sooner Muon reaches the held-out loss of our best AdamW. docs/optimizers.md has the results.

    python benchmarks/time_to_loss.py my-text/ --tokenizer my-tokenizer/

Both sides get the same models, batches, schedule and search for a learning rate, and every run is finished:
its schedule is laid over its own length. AdamW's loss after --steps is the target. Muon's time to reach it is
interpolated between two runs that end on either side of it.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer.core import Callback, State
from composer.loggers import Logger

from foundry_ext import apply_to_train_specs, train

RATE_RATIO = 2  # between neighbours in the search for a learning rate
LENGTH_RATIO = 1.25  # between the lengths of Muon's runs
# Where each search begins.
FIRST_RATES = {("llama", "adamw"): 1e-2, ("llama", "muon"): 4e-2, ("t5", "adamw"): 6e-2, ("t5", "muon"): 6e-2}
OPTIMIZERS = {
    ("llama", "adamw"): {"name": "decoupled_adamw", "weight_decay": 0.0},
    ("llama", "muon"): {"name": "muon", "momentum": 0.85},
    ("t5", "adamw"): {"name": "adamw_scaled", "betas": [0.9, 0.95]},
    ("t5", "muon"): {"name": "muon", "momentum": 0.85, "scale_parameter": True},
}
# On both sides, the parameters that match take this multiple of the learning rate.
RATE_MULTIPLES = {"llama": {"embed_tokens": 3}, "t5": {"shared|lm_head": 3}}


@dataclass(frozen=True)
class Trial:
    family: str
    width: int
    side: str
    steps: int
    lr: float
    seed: int


@dataclass(frozen=True)
class Result:
    loss: float
    seconds: float
    parameters: int


class StepClock(Callback):
    """CPU time in training steps, loading included. On one thread it is an idle machine's wall time."""

    seconds = 0.0

    def init(self, state: State, logger: Logger) -> None:
        StepClock.seconds = 0.0

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._start = time.process_time()

    def batch_end(self, state: State, logger: Logger) -> None:
        StepClock.seconds += time.process_time() - self._start


def run_config(trial: Trial, args: argparse.Namespace, run_dir: str) -> dict[str, Any]:
    width, heads, layers = trial.width, trial.width // 16, args.layers
    if trial.family == "t5":
        sizes = {"d_model": width, "d_ff": 3 * width, "num_heads": heads, "num_layers": layers}
    else:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads}
    groups = [
        {"param_str_match": names, "lr": trial.lr * times}
        for names, times in RATE_MULTIPLES[trial.family].items()
    ]
    return {
        "run_dir": run_dir,
        "device": "cpu",
        "seed": trial.seed,
        "max_seq_len": 128,
        "global_train_batch_size": args.batch,
        "max_duration": f"{trial.steps}ba",
        "eval_interval": "1dur",
        "save_interval": "0ba",
        "model": {"name": f"hf_{trial.family}", "flavor": "debug", "config_overrides": sizes},
        "tokenizer": {"name": args.tokenizer},
        "train_loader": {
            "name": "text_denoising" if trial.family == "t5" else "text",
            "dataset": {"path": args.text, "eval_fraction": args.eval_fraction},
        },
        "optimizer": {**OPTIMIZERS[trial.family, trial.side], "lr": trial.lr, "param_groups": groups},
        "scheduler": {"name": "wsd", "t_warmup": "0.1dur", "t_decay": "0.5dur"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
    }


class Trials:
    """Runs each trial once. Results are kept in a file, so that a benchmark that was stopped goes on."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        lines = args.results.read_text().splitlines() if args.results.exists() else []
        self._results = {json.dumps(row["config"]): Result(**row["result"]) for row in map(json.loads, lines)}

    def __getitem__(self, trial: Trial) -> Result:
        config = run_config(trial, self._args, "")
        if (key := json.dumps(config)) not in self._results:
            self._results[key] = result = self._run(trial)
            print(f"  {trial}: loss {result.loss:.3f} in {result.seconds:.1f} s", flush=True)
            with self._args.results.open("a") as file:
                print(json.dumps({"config": config, "result": dataclasses.asdict(result)}), file=file)
        return self._results[key]

    def _run(self, trial: Trial) -> Result:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            trainer = train(run_config(trial, self._args, folder))
            trainer.close()
            last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        return Result(last["eval_cross_entropy"], StepClock.seconds, trainer.state.model.n_total_params)

    def tuned(self, trial: Trial) -> Trial:
        """Walk the learning rate until both of its neighbours are worse."""
        while True:
            near = [dataclasses.replace(trial, lr=trial.lr * RATE_RATIO**power) for power in (0, -1, 1)]
            if (best := min(near, key=lambda each: self[each].loss)) == trial:
                return trial
            trial = best

    def cost_to_reach(self, target: float, trial: Trial) -> tuple[float, float]:
        """Steps and seconds, interpolated in their logarithms between the finished runs around `target`."""
        is_short = self[trial].loss > target
        for _ in range(10):
            steps = round(trial.steps * LENGTH_RATIO ** (1 if is_short else -1))
            other = dataclasses.replace(trial, steps=steps)
            if (self[other].loss > target) != is_short:
                share = (self[trial].loss - target) / (self[trial].loss - self[other].loss)
                pairs = (trial.steps, other.steps), (self[trial].seconds, self[other].seconds)
                steps_needed, seconds = (first * (second / first) ** share for first, second in pairs)
                return steps_needed, seconds
            trial = other
        return math.nan, math.nan


def compare(family: str, width: int, args: argparse.Namespace, trials: Trials) -> list[str]:
    """A row of the table for each seed. The rates are tuned on the first."""
    adamw, muon = (
        trials.tuned(Trial(family, width, side, steps, FIRST_RATES[family, side], args.seeds[0]))
        for side, steps in (("adamw", args.steps), ("muon", args.steps // 2))
    )
    rows = []
    for seed in args.seeds:
        baseline = trials[dataclasses.replace(adamw, seed=seed)]
        steps, seconds = trials.cost_to_reach(baseline.loss, dataclasses.replace(muon, seed=seed))
        rows.append(
            f"| {family} | {width} | {baseline.parameters:,} | {seed} | {baseline.loss:.3f} "
            f"| {adamw.lr:g} | {baseline.seconds:.1f} | {muon.lr:g} | {steps:.0f} | {seconds:.1f} "
            f"| {args.steps / steps:.2f}× | {baseline.seconds / seconds:.2f}× |"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", help="a file, folder or glob, as dataset.path")
    parser.add_argument("--tokenizer", required=True, help="with sentinels, as from `tokenizer --style t5`")
    parser.add_argument("--families", nargs="+", choices=("llama", "t5"), default=["llama", "t5"])
    parser.add_argument("--widths", nargs="+", type=int, default=[32, 64], help="multiples of 16")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--layers", type=int, default=2, help="in each stack")
    parser.add_argument("--steps", type=int, default=200, help="of AdamW")
    parser.add_argument("--batch", type=int, default=16, help="rows of 128 tokens")
    parser.add_argument("--eval_fraction", type=float, default=0.01)
    parser.add_argument("--results", type=Path, default=Path("time_to_loss.jsonl"), help="every run so far")
    args = parser.parse_args()

    torch.set_num_threads(1)
    apply_to_train_specs(
        lambda spec: dataclasses.replace(spec, build_metrics_processor_fn=lambda _: StepClock())
    )
    trials = Trials(args)
    rows = [
        row for width in args.widths for name in args.families for row in compare(name, width, args, trials)
    ]
    print(
        "| Model | Width | Size | Seed | Loss | AdamW: lr | s | Muon: lr | Steps | s | By steps | By time |"
    )
    print("|---" + "|--:" * 11 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
