"""Draw the curves in runs' metrics.jsonl. Imports no torch."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from foundry_ext.errors import DataError

Record = dict[str, Any]

_LINE_STYLES = ("-", "--", ":", "-.")
_MOST_POINTS = 400  # longer curves are drawn faintly, under their means over windows of steps


def _throughput(record: Record) -> float | None:
    return (
        record["tokens"] / record["step_seconds"]
        if record.get("tokens") and record.get("step_seconds")
        else None
    )


_PANELS: dict[str, Callable[[Record], Any]] = {
    "Training loss": lambda record: record.get("loss"),
    "Held-out cross-entropy": lambda record: record.get("eval_cross_entropy"),
    "z-loss": lambda record: record.get("z_loss"),
    "Gradient norm, before clipping": lambda record: record.get("grad_norm"),
    "Learning rate": lambda record: record.get("lr"),
    "Tokens per second": _throughput,
}
_NEVER_NEAR_ZERO = ("Training loss", "Held-out cross-entropy")


def draw(run_dirs: Sequence[str | os.PathLike[str]], out_path: str | os.PathLike[str]) -> Figure:
    """Save one picture of all the runs, in the format that the file's suffix names."""
    files = [Path(run) if Path(run).is_file() else Path(run) / "metrics.jsonl" for run in run_dirs]
    runs = [_read(file) for file in files]

    # No pyplot: it would pick a window system, and keep the figure alive in the user's process.
    figure = Figure(figsize=(13, 7.5), dpi=110, layout="constrained")
    FigureCanvasAgg(figure)
    for axes, (title, measure) in zip(figure.subplots(2, 3, sharex=True).flat, _PANELS.items(), strict=True):
        _draw_panel(axes, title, measure, runs)
    handles = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
    figure.legend(handles, _labels(files), loc="outside upper center", ncols=min(len(runs), 4), frameon=False)
    for axes in figure.axes[3:]:
        axes.set_xlabel("step")
    try:
        Path(out_path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out_path)
    except (OSError, ValueError) as error:
        raise DataError(f"Can't write the picture {out_path}: {error}") from None
    return figure


def _read(file: Path) -> list[Record]:
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True)
    except OSError as error:
        raise DataError(f"{file}: {error.strerror}. Give the folder of a run that has trained.") from None
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        # A last line with no end is still being written, or was cut off by a kill.
        elif line.strip() and line.endswith("\n"):
            raise DataError(f"{file}:{number}: not a JSON record with a step. Repair or delete the line.")
    if not records:
        raise DataError(f"{file} has no steps yet. Try again when the run has taken one.")
    return records


def _draw_panel(axes: Axes, title: str, measure: Callable[[Record], Any], runs: list[list[Record]]) -> None:
    styles: dict[str | None, str] = {}  # a run with several eval loaders has a curve for each
    for index, records in enumerate(runs):
        points: dict[str | None, list[tuple[int, float]]] = {}
        for record in records:
            value = measure(record)
            if isinstance(value, int | float) and math.isfinite(value):
                points.setdefault(record.get("label"), []).append((record["step"], value))
        for label, curve in points.items():
            style = styles.setdefault(label, _LINE_STYLES[len(styles) % len(_LINE_STYLES)])
            _draw_curve(axes, curve, f"C{index}", style)
    if len(styles) > 1:
        handles = [Line2D([], [], color="grey", linestyle=style) for style in styles.values()]
        axes.legend(handles, [label or "eval" for label in styles], frameon=False)

    axes.set_title(title, loc="left", fontsize=11)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    if not axes.lines:
        axes.text(0.5, 0.5, "not recorded", transform=axes.transAxes, ha="center", color="grey")
        axes.set_yticks([])
    elif title not in _NEVER_NEAR_ZERO:
        axes.set_ylim(0, axes.dataLim.y1 * 1.08 or 1)


def _draw_curve(axes: Axes, points: list[tuple[int, float]], colour: str, style: str) -> None:
    steps, values = np.array(points, dtype=float).T
    if len(points) > _MOST_POINTS:
        axes.plot(steps, values, color=colour, alpha=0.15, linewidth=0.5)
        steps, values = (
            np.array([window.mean() for window in np.array_split(series, _MOST_POINTS)])
            for series in (steps, values)
        )
    marker = "." if len(steps) < 30 else None
    axes.plot(steps, values, color=colour, linestyle=style, linewidth=1.3, marker=marker)


def _labels(files: list[Path]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    folders = [file.resolve().parent.parts for file in files]
    length = 1
    while len({parts[-length:] for parts in folders}) < len(set(folders)):
        length += 1
    return ["/".join(parts[-length:]) for parts in folders]
