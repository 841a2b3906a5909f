"""Draw the curves in runs' metrics.jsonl. Imports no torch."""

import json
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from foundry_ext.errors import DataError

Record = dict[str, Any]
# By a record's key, and then by evaluator: steps and values in turn. A long run has millions.
Curves = dict[str, dict[str, array]]

_PANELS = {
    "loss": "Training loss",
    "eval_cross_entropy": "Held-out cross-entropy",
    "z_loss": "z-loss",
    "grad_norm": "Gradient norm, before clipping",
    "lr": "Learning rate",
    "throughput": "Tokens per second",
}
# Every other `eval_` key that a run has gets a panel too.
_EVAL_TITLES = {
    "eval_accuracy": "Held-out token accuracy",
    "eval_exact_match": "Exact match",
    "eval_rouge1": "ROUGE-1",
    "eval_rouge2": "ROUGE-2",
    "eval_rougeL": "ROUGE-L",
}
_NEVER_NEAR_ZERO = ("loss", "eval_cross_entropy")
_COLOURS = 10  # in matplotlib's cycle
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ".sx^+vD*"
_MOST_POINTS = 400  # longer curves are drawn faintly, under their means over windows of steps
_MOST_BYTES_PARSED = 1 << 23  # a longer file's ordinary steps are sampled evenly


@rc_context({"text.parse_math": False})  # a name may have dollar signs in it
def draw(run_dirs: Sequence[str | os.PathLike[str]], out_path: str | os.PathLike[str]) -> Figure:
    """Save one picture of all the runs, in the format that the file's suffix names."""
    files = [Path(run) if Path(run).is_file() else Path(run) / "metrics.jsonl" for run in run_dirs]
    runs = [_read_curves(file) for file in files]
    evaluated = [key for run in runs for key in run if key.startswith("eval_")]
    titles = {
        key: _EVAL_TITLES.get(key, key.removeprefix("eval_")) for key in evaluated if key not in _PANELS
    }
    titles = _PANELS | titles
    labels = list(dict.fromkeys(label for run in runs for key in evaluated for label in run.get(key, ())))
    looks = {label: _look(number, by_colour=len(runs) == 1) for number, label in enumerate(labels)}

    columns = 4 if len(titles) % 3 else 3
    rows = math.ceil(len(titles) / columns)
    legend_rows = math.ceil(len(looks) / 5) if len(looks) > 1 else 0
    # No pyplot: it would pick a window system, and keep the figure alive in the user's process.
    figure = Figure(
        figsize=(4 * columns + 1, 3.75 * rows + 0.25 * legend_rows), dpi=110, layout="constrained"
    )
    FigureCanvasAgg(figure)
    for number, (key, title) in enumerate(titles.items(), start=1):
        axes = figure.add_subplot(rows, columns, number, sharex=figure.axes[0] if figure.axes else None)
        axes.set_title(title, loc="left", fontsize=11)
        _draw_panel(axes, key, runs, looks)
    for axes in figure.axes[-columns:]:
        axes.set_xlabel("step")
    handles = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
    figure.legend(handles, _labels(files), loc="outside upper center", ncols=min(len(runs), 4), frameon=False)
    if legend_rows:
        handles = [Line2D([], [], **{"color": "grey", **look}) for look in looks.values()]
        figure.legend(handles, labels, loc="outside lower center", ncols=min(len(looks), 5), frameon=False)
    try:
        Path(out_path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out_path)
    except (OSError, ValueError) as error:
        raise DataError(f"Can't write the picture {out_path}: {error}") from None
    return figure


def _read_curves(file: Path) -> Curves:
    curves: Curves = {}
    for record in _records(file):
        if record.get("tokens") and record.get("step_seconds"):
            record["throughput"] = record["tokens"] / record["step_seconds"]
        if record.get("spike"):
            record["spike"] = record.get("loss")
        label = str(record.get("label", "eval"))
        for key, value in record.items():
            is_drawn = key in _PANELS or key == "spike" or key.startswith("eval_")
            if is_drawn and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(key, {}).setdefault(label, array("d")).extend((record["step"], value))
    if not curves:
        raise DataError(f"{file} has no steps yet. Try again when the run has taken one.")
    return curves


def _records(file: Path) -> Iterator[Record]:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            stride = 1 + file.stat().st_size // _MOST_BYTES_PARSED
            for number, line in enumerate(lines, start=1):
                if (number - 1) % stride and '"spike"' not in line and '"eval_' not in line:
                    continue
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


def _look(number: int, by_colour: bool) -> dict[str, Any]:
    """How an evaluator's lines differ from the others'. With several runs, colour is taken."""
    look = {"color": f"C{number % _COLOURS}"} if by_colour else {}
    marker, style = divmod(number // _COLOURS if by_colour else number, len(_LINE_STYLES))
    # A lone point has no line to show a style on.
    return look | {"linestyle": _LINE_STYLES[style], "marker": _MARKERS[(marker + style) % len(_MARKERS)]}


def _draw_panel(axes: Axes, key: str, runs: list[Curves], looks: dict[str, dict[str, Any]]) -> None:
    for index, run in enumerate(runs):
        for label, points in run.get(key, {}).items():
            look = looks[label] if key.startswith("eval_") else {"marker": "."}
            _draw_curve(axes, points, {"color": f"C{index}", **look})
        for points in run.get("spike", {}).values() if key == "loss" else ():
            axes.scatter(points[::2], points[1::2], marker="x", color="red", zorder=3, label="loss spike")
    if axes.collections:
        axes.legend(handles=axes.collections[:1], frameon=False)

    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    if not axes.lines:
        axes.text(0.5, 0.5, "not recorded", transform=axes.transAxes, ha="center", color="grey")
        axes.set_yticks([])
    elif key not in _NEVER_NEAR_ZERO and axes.dataLim.y0 >= 0:
        axes.set_ylim(0, axes.dataLim.y1 * 1.08 or 1)


def _draw_curve(axes: Axes, points: array, look: dict[str, Any]) -> None:
    steps, values = np.array(points).reshape(-1, 2).T
    if len(steps) > _MOST_POINTS:
        axes.plot(steps, values, color=look["color"], alpha=0.15, linewidth=0.5)
        steps, values = (
            np.array([window.mean() for window in np.array_split(series, _MOST_POINTS)])
            for series in (steps, values)
        )
    if len(steps) >= 30:
        look = look | ({"marker": None} if look["marker"] == "." else {"markevery": 0.1})
    axes.plot(steps, values, linewidth=1.3, markersize=5, **look)


def _labels(files: list[Path]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    folders = [file.resolve().parent.parts for file in files]
    length = 1
    while len({parts[-length:] for parts in folders}) < len(set(folders)):
        length += 1
    return ["/".join(parts[-length:]) for parts in folders]
