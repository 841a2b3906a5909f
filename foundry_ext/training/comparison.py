"""Compare runs: the settings in which they differ, and a table with the best first. Imports no torch."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from foundry_ext import quantities
from foundry_ext.errors import ConfigError, DataError, nearest_hint
from foundry_ext.training.direction import lower_is_better
from foundry_ext.training.run_log import RunLog, run_names

Row = dict[str, object]

# Names and places, which differ between any two runs, and `variables`, whose values show where they are used.
_NOT_SETTINGS = ("run_name", "run_dir", "save_folder", "loggers", "variables")


def differing_settings(runs: list[RunLog]) -> dict[str, list[object]]:
    """By dotted key, each run's value, or None where it has left the key out."""
    configs = [dict(_flattened(run.stored("config.yaml"), "")) for run in runs]
    keys = dict.fromkeys(
        key for config in configs for key in config if key.split(".")[0] not in _NOT_SETTINGS
    )
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: column for key, column in values.items() if len(set(column)) > 1}


def _flattened(value: object, key: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict) and value:
        for name, child in value.items():
            yield from _flattened(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, json.dumps(value, default=str) if isinstance(value, list | dict) else value


def choose_metric(runs: list[RunLog], asked: str | None) -> str:
    """The figure to rank by. Unless one is asked for, the held-out loss if the runs have it."""
    known = [
        key for key in dict.fromkeys(key for run in runs for key in run.curves) if key.startswith("eval_")
    ]
    if asked is None:
        return "eval_cross_entropy" if "eval_cross_entropy" in known else "loss"
    if asked not in ("loss", *known):
        raise ConfigError(
            f"--metric: these runs have {', '.join(['loss', *known])}.{nearest_hint(asked, known)}"
        )
    return asked


def compare(runs: list[RunLog], metric: str) -> list[Row]:
    """A row for each run, best first. A figure that a run lacks is None."""
    settings, sign = differing_settings(runs), 1 if lower_is_better(metric) else -1
    ranked = []
    for index, (run, name) in enumerate(zip(runs, run_names(runs), strict=True)):
        row: Row = {"run": name, **{key: column[index] for key, column in settings.items()}}
        row["parameters"] = run.stored("sizes.json").get("parameters")
        for heading, key in (("tokens", "tokens"), ("flops", "flops"), ("seconds", "step_seconds")):
            totals = run.running_total(key)
            row[heading] = float(totals[-1, 1]) if len(totals) else None
        row["final loss"] = score = run.final("loss")
        if metric != "loss":
            points = [(value, int(step)) for step, value in run.mean_curve(metric) if np.isfinite(value)]
            score, step = min(points, key=lambda point: sign * point[0], default=(math.nan, None))
            row |= {f"best {metric}": float(score) if points else None, "at step": step}
        ranked.append((math.inf if math.isnan(score) else sign * score, index, row))
    return [row for *_, row in sorted(ranked)]


def as_text(rows: list[Row]) -> str:
    """Aligned columns, without those that no run has a value for."""
    columns = []
    for heading in rows[0]:
        cells = [_cell(heading, row[heading]) for row in rows]
        if any(row[heading] is not None for row in rows):
            cells.insert(0, "time" if heading == "seconds" else heading.split(".config_overrides.")[-1])
            columns.append([cell.ljust(max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(heading: str, value: object) -> str:
    if not isinstance(value, int | float):
        return "-" if value is None else str(value)
    if heading in ("parameters", "tokens"):
        return quantities.count(value)
    if heading == "seconds":
        return quantities.duration(value)
    if heading.startswith(("final ", "best ")):
        return f"{value:#.5g}"
    return f"{value:.3g}" if heading == "flops" else str(value)


def write_csv(rows: list[Row], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    except OSError as error:
        raise DataError(f"Can't write {path}: {error.strerror}. Name another file with --csv.") from None
