"""How much sooner Muon reaches the held-out loss of our best AdamW. README.md has the results.

    python benchmarks/time_to_loss.py my-text/ --tokenizer my-tokenizer/

Both sides get the same models, batches and search for settings, and every run is finished: its schedule is
laid over its own length. AdamW's loss after --steps is the target. That run, and a run of Muon that ends no
higher, are then repeated against the clock, so leave the machine idle.
"""

import argparse
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from time_to_loss_runs import GROUPS, Trial, run, run_config, run_in_turns

# Each search begins near the best settings for width 64, which keeps it short.
# `warmup` is in steps, and so are the memories 1 / (1 - β) of the two moments.
FIRST_SETTINGS: dict[tuple[str, str], dict[str, float]] = {
    ("llama", "adamw"): {"lr": 0.005, "embedding": 0.02, "norms": 0.02, "warmup": 16, "square_memory": 20},
    ("llama", "muon"): {"lr": 0.0283, "embedding": 0.08, "norms": 0.02, "warmup": 4, "square_memory": 80},
    ("t5", "adamw"): {"lr": 0.06, "embedding": 0.17, "norms": 0.015, "warmup": 4, "square_memory": 20},
    ("t5", "muon"): {"lr": 0.24, "embedding": 0.24, "norms": 0.0075, "warmup": 2, "square_memory": 40},
}
FOR_BOTH_SIDES = {"llama": {"memory": 2.5}, "t5": {"memory": 2.5, "positions": 0.06}}
SENSITIVE = ("lr", "embedding")  # These move by √2, the rest by 2, and only these are retuned for a width.
MUON_SHARE = 0.7  # of AdamW's steps: the length at which Muon is tuned
SMALLEST_GAIN = 0.002  # of loss, for which the search moves
LENGTH_RATIO = 1.15  # between the runs that enclose the target


class Search:
    """Runs each trial once. Losses are kept in a file, so that a search that was stopped goes on."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        args.results.touch()

    def loss(self, trial: Trial) -> float:
        config = run_config(trial, self._args, "")
        for row in map(json.loads, self._args.results.read_text().splitlines()):
            if row["config"] == config:
                return row["loss"]
        loss = run(trial, self._args).loss
        print(f"  {trial}: loss {loss:.4f}", flush=True)
        with self._args.results.open("a") as file:
            print(json.dumps({"config": config, "loss": loss}), file=file)
        return loss

    def tuned(self, trial: Trial, names: Sequence[str]) -> Trial:
        """Raise or lower each setting in turn, for as long as that helps."""
        for name in names:
            first = trial
            for direction in (-1, 1):
                while (other := _moved(trial, name, direction)) and (
                    self.loss(other) < self.loss(trial) - SMALLEST_GAIN
                ):
                    trial = other
                if trial != first:
                    break
        return trial

    def shortest_to_reach(self, target: float, trial: Trial) -> Trial:
        """A run that ends at or below `target`, its length interpolated between two that enclose it."""

        def lasting(steps: float) -> Trial:
            return dataclasses.replace(trial, steps=math.ceil(steps))

        short = long = trial
        while self.loss(short) <= target:
            short, long = lasting(short.steps / LENGTH_RATIO - 1), short
        while not self.loss(long) <= target:
            if long.steps > 2 * self._args.steps:
                raise SystemExit(f"{long} is twice as long as AdamW's run, and still ends above it.")
            short, long = long, lasting(long.steps * LENGTH_RATIO)
        share = (self.loss(short) - target) / (self.loss(short) - self.loss(long))
        between = lasting(short.steps + share * (long.steps - short.steps))
        while between.steps < long.steps and self.loss(between) > target:
            between = lasting(min(between.steps * 1.01, long.steps))
        return between


def _moved(trial: Trial, name: str, direction: int) -> Trial | None:
    value = float(f"{trial.settings[name] * 2 ** (direction / (2 if name in SENSITIVE else 1)):.3g}")
    is_rate = name == "lr" or name in GROUPS
    is_valid = is_rate or 1 <= value <= trial.steps
    return dataclasses.replace(trial, settings=trial.settings | {name: value}) if is_valid else None


def tune(family: str, side: str, args: argparse.Namespace) -> Iterator[Trial]:
    """The best trial at each width, on the first seed."""
    steps = round(args.steps * (MUON_SHARE if side == "muon" else 1))
    settings = FIRST_SETTINGS[family, side] | FOR_BOTH_SIDES[family]
    names = [*settings, *SENSITIVE]  # again at the end, since the others move their best values
    for width in args.widths:
        trial = Search(args).tuned(Trial(family, side, width, steps, args.seeds[0], settings), names)
        settings, names = trial.settings, list(SENSITIVE)
        yield trial


def race(adamw: Trial, muon: Trial, args: argparse.Namespace) -> list[Any]:
    """A row of the table."""
    search = Search(args)
    muon = search.shortest_to_reach(search.loss(adamw), muon)
    slow, fast = run_in_turns([adamw, muon], args)
    return [
        *(adamw.family, adamw.width, f"{slow.parameters:,}", adamw.seed),
        *(f"{slow.loss:.3f}", f"{slow.seconds:.1f}", muon.steps, f"{fast.loss:.3f}", f"{fast.seconds:.1f}"),
        *(f"{adamw.steps / muon.steps:.2f}×", f"{slow.seconds / fast.seconds:.2f}×"),
    ]


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print()
    for row in (header, ["--:"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", help="a file, folder or glob, as dataset.path")
    parser.add_argument("--tokenizer", required=True, help="with sentinels, as from `tokenizer --style t5`")
    parser.add_argument("--families", nargs="+", choices=("llama", "t5"), default=["llama", "t5"])
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 128], help="multiples of 16")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--layers", type=int, default=2, help="in each stack")
    parser.add_argument("--steps", type=int, default=200, help="of AdamW")
    parser.add_argument("--batch", type=int, help="rows of 128 tokens; by default 16 for Llama and 64 for T5")
    parser.add_argument("--eval_fraction", type=float, default=0.01)
    parser.add_argument("--results", type=Path, default=Path("time_to_loss.jsonl"), help="every run so far")
    args = parser.parse_args()

    pairs = [
        pair
        for family in args.families
        for pair in zip(tune(family, "adamw", args), tune(family, "muon", args), strict=True)
    ]
    races = [
        race(dataclasses.replace(adamw, seed=seed), dataclasses.replace(muon, seed=seed), args)
        for adamw, muon in pairs
        for seed in args.seeds
    ]
    names = list(dict.fromkeys(name for pair in pairs for name in pair[0].settings))
    print_table(
        ["Model", "Width", "Optimizer", *names],
        [
            [trial.family, trial.width, trial.side, *(trial.settings.get(name, "") for name in names)]
            for pair in pairs
            for trial in pair
        ],
    )
    header = "Model, Width, Parameters, Seed, AdamW: loss, s, Muon: steps, Loss, s, By steps, By time"
    print_table(header.split(", "), races)


if __name__ == "__main__":
    main()
