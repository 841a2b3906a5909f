"""Read what a run's folder says of it: its curves, settings and size. Imports no torch."""

import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from foundry_ext.errors import DataError

_MOST_BYTES_PARSED = 1 << 23  # a longer file's ordinary steps are sampled evenly


@dataclass(frozen=True)
class RunLog:
    """`curves` has rows of a step and a value, by key and then by evaluator. A null is NaN."""

    folder: Path
    curves: dict[str, dict[str, np.ndarray]]

    @classmethod
    def read(cls, path: Path) -> "RunLog":
        """From a run's folder, or its metrics.jsonl."""
        file = path if path.is_file() else path / "metrics.jsonl"
        points: dict[str, dict[str, array]] = {}  # a long run has too many for lists
        for record in _records(file):
            if record.get("tokens") and record.get("step_seconds"):
                record["throughput"] = record["tokens"] / record["step_seconds"]
            if record.get("spike"):
                record["spike"] = record.get("loss")
            step, label = record.pop("step"), str(record.pop("label", "eval"))
            for key, value in record.items():
                if value is None or isinstance(value, int | float):
                    curve = points.setdefault(key, {}).setdefault(label, array("d"))
                    curve.extend((step, math.nan if value is None else value))
        if not points:
            raise DataError(f"{file} has no steps yet. Try again when the run has taken one.")
        curves = {
            key: {label: np.reshape(each, (-1, 2)) for label, each in points[key].items()} for key in points
        }
        return cls(file.resolve().parent, curves)

    def mean_curve(self, key: str) -> np.ndarray:
        """At each step, the mean over the evaluators that have the figure. It may be empty."""
        steps, values = np.concatenate([np.empty((0, 2)), *self.curves.get(key, {}).values()]).T
        distinct, places = np.unique(steps, return_inverse=True)
        return np.column_stack([distinct, np.bincount(places, values) / np.bincount(places)])

    def running_total(self, key: str) -> np.ndarray:
        """Of `tokens`, `flops` or `step_seconds`. A step that was sampled stands for those before it."""
        steps, values = self.mean_curve(key).T
        return np.column_stack([steps, np.cumsum(values * np.diff(steps, prepend=steps[:1] - 1))])

    def final(self, key: str) -> float:
        """An evaluation's last value, or the mean over the last 2% of steps. NaN if there is none."""
        values = self.mean_curve(key)[:, 1]
        count = 1 if key.startswith("eval_") else math.ceil(len(values) / 50)
        finite = values[-count:][np.isfinite(values[-count:])]
        return float(finite.mean()) if len(finite) else math.nan

    def stored(self, name: str) -> dict[str, Any]:
        """The content of config.yaml or sizes.json, or nothing where the run has no such file."""
        try:
            content = yaml.safe_load((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, yaml.YAMLError) as error:
            raise DataError(f"{self.folder / name} can't be read: {error}") from None
        return content if isinstance(content, dict) else {}


def run_names(runs: list[RunLog]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    folders = [run.folder.parts for run in runs]
    length = 1
    while len({parts[-length:] for parts in folders}) < len(set(folders)):
        length += 1
    return ["/".join(parts[-length:]) for parts in folders]


def _records(file: Path) -> Iterator[dict[str, Any]]:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            stride = 1 + file.stat().st_size // _MOST_BYTES_PARSED
            for number, line in _sample(stream, stride):
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    yield record
                # A last line with no end is still being written, or was cut off by a kill.
                elif line.strip() and line.endswith("\n"):
                    raise DataError(
                        f"{file}:{number}: not a JSON record with a step. Repair or delete the line."
                    )
    except OSError as error:
        raise DataError(f"{file}: {error.strerror}. Give the folder of a run that has trained.") from None


def _sample(lines: Iterator[str], stride: int) -> Iterator[tuple[int, str]]:
    """By number: every `stride`-th line, every unusual one, and the step before each of those and the end."""
    skipped: list[tuple[int, str]] = []
    for number, line in enumerate(lines, start=1):
        if '"spike"' in line or '"eval_' in line or '"weight_rms/' in line:
            yield from skipped
        elif (number - 1) % stride:
            skipped = [(number, line)]
            continue
        skipped = []
        yield number, line
    yield from skipped
