"""Draw runs' curves, and a sweep's final losses. Imports no torch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from foundry_ext.errors import DataError
from foundry_ext.training.comparison import choose_metric, differing_settings
from foundry_ext.training.direction import lower_is_better
from foundry_ext.training.run_log import RunLog, run_names

Style = dict[str, Any]  # matplotlib's keywords for a line

# Every other `eval_` key that a run has gets a panel too.
_PANELS = {
    "loss": "Training loss",
    "eval_cross_entropy": "Held-out cross-entropy",
    "z_loss": "z-loss",
    "grad_norm": "Gradient norm, before clipping",
    "lr": "Learning rate",
    "throughput": "Tokens per second",
    "eval_accuracy": "Held-out accuracy",
    "eval_exact_match": "Exact match",
    "eval_rouge1": "ROUGE-1",
    "eval_rouge2": "ROUGE-2",
    "eval_rougeL": "ROUGE-L",
    "log_sum_exp": "Mean log-sum-exp of the logits",
}
# A run has these for each block, as `activation_rms/block.0`.
_BLOCK_PANELS = {
    "max_attention_logit": "Largest attention logit",
    "activation_rms": "RMS of activations",
    "gradient_rms": "RMS of gradients",
    "weight_rms": "RMS of weights",
    "update_rms": "RMS of updates",
}
# For each choice of `x` but the step: the key that is added up, and the axis's label.
_TOTALS = {"tokens": ("tokens", "tokens"), "flops": ("flops", "FLOPs"), "time": ("step_seconds", "seconds")}
_NEVER_NEAR_ZERO = ("loss", "eval_cross_entropy", "log_sum_exp")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ".sx^+vD*"
_MOST_POINTS = 400  # longer curves are drawn faintly, under their means over windows of steps


@rc_context({"text.parse_math": False})  # a name may have dollar signs in it
def draw(runs: list[RunLog], out_path: Path, x: str = "step", metric: str | None = None) -> Figure:
    """Save one picture of all the runs, in the format that the file's suffix names.

    Args:
        runs: What to draw.
        out_path: The file to write.
        x: What the curves are drawn over: `step`, `tokens`, `flops` or `time`.
        metric: The figure for a sweep's panel; by default the held-out loss.
    """
    evaluated = [key for run in runs for key in run.curves if key.startswith("eval_")]
    keys = [key for key in dict.fromkeys([*_PANELS, *evaluated]) if any(_has_curve(run, key) for run in runs)]
    keys += [key for key in _BLOCK_PANELS if any(_by_block(run, key) for run in runs)]
    labels = list(
        dict.fromkeys(label for run in runs for key in evaluated for label in run.curves.get(key, ()))
    )
    styles = _evaluator_styles(labels, by_colour=len(runs) == 1)
    names, colours, swept = run_names(runs), _colours(len(runs)), _swept_settings(runs)

    count = len(keys) + bool(swept) or 1
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    legend_rows = math.ceil(len(runs) / columns) + math.ceil(len(labels) / columns)
    # No pyplot: it would pick a window system, and keep the figure alive in the user's process.
    figure = Figure(figsize=(4 * columns + 1, 3.6 * rows + 0.25 * legend_rows), dpi=110, layout="constrained")
    FigureCanvasAgg(figure)
    for number, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, columns, number, sharex=figure.axes[0] if figure.axes else None)
        axes.set_title(_title(key), loc="left", fontsize=11)
        if key in _BLOCK_PANELS:
            _draw_blocks(axes, key, x, runs, colours)
        else:
            _draw_panel(axes, key, x, list(zip(runs, names, colours, strict=True)), styles)
        _label_x(axes, x)
    if swept:
        _draw_sweep(figure.add_subplot(rows, columns, count), runs, swept, choose_metric(runs, metric))
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], color=colour) for colour in colours]
    figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False)
    if len(labels) > 1:
        handles = [Line2D([], [], **{"color": "grey", **style}) for style in styles.values()]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    try:
        out_path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out_path)
    except (OSError, ValueError) as error:
        raise DataError(f"Can't write the picture {out_path}: {error}") from None
    return figure


def _title(key: str) -> str:
    return (_PANELS | _BLOCK_PANELS).get(key, key.removeprefix("eval_"))


def _has_curve(run: RunLog, key: str) -> bool:
    """A run without z-loss records zeros."""
    values = [value for curve in run.curves.get(key, {}).values() for value in curve[:, 1]]
    return any(np.isfinite(value) and (value or key != "z_loss") for value in values)


def _colours(count: int) -> list[str]:
    if count <= 10:
        return [f"C{number}" for number in range(count)]
    return [to_hex(colour) for colour in colormaps["turbo"](np.linspace(0.03, 0.97, count))]


def _evaluator_styles(labels: list[str], by_colour: bool) -> dict[str, Style]:
    """How an evaluator's lines differ from the others'. With several runs, colour is taken."""
    if by_colour:
        return {
            label: {"color": c, "marker": "."} for label, c in zip(labels, _colours(len(labels)), strict=True)
        }
    styles = {}
    for number, label in enumerate(labels):
        marker, line = divmod(number, len(_LINE_STYLES))
        # A lone point has no line to show a style on.
        styles[label] = {"linestyle": _LINE_STYLES[line], "marker": _MARKERS[(marker + line) % len(_MARKERS)]}
    return styles


def _draw_panel(
    axes: Axes, key: str, x: str, runs: list[tuple[RunLog, str, str]], styles: dict[str, Style]
) -> None:
    """`runs` come with their names and colours."""
    by_label: dict[str, dict[str, np.ndarray]] = {}
    for run, name, colour in runs:
        for label, curve in run.curves.get(key, {}).items():
            steps, values = curve[np.isfinite(curve[:, 1])].T
            if len(steps):
                style = styles[label] if key.startswith("eval_") else {"marker": "."}
                _draw_curve(axes, _positions(run, steps, x), values, {"color": colour, **style})
                by_label.setdefault(label, {})[name] = values

    bottom, top = axes.dataLim.intervaly
    if key == "grad_norm" or lower_is_better(key):
        top = max(_usual_top(list(curves.values())) for curves in by_label.values())
        above = [name for curves in by_label.values() for name, values in curves.items() if values[-1] > top]
        if above and len(runs) > 1:
            named = list(dict.fromkeys(above))
            note = ", ".join(named) if len(named) < 3 else f"{len(named)} runs"
            axes.text(1, 1, f"↑ {note}", transform=axes.transAxes, ha="right", va="top", fontsize=8)
    lowest_peak = min(values.max() for curves in by_label.values() for values in curves.values())
    if key == "lr" and top > 10 * lowest_peak > 0:  # a sweep's lower rates would all lie on the axis
        axes.set(yscale="log", ylim=(lowest_peak / 20, top * 2))
        axes.yaxis.set_major_formatter("{x:g}")
    elif key not in _NEVER_NEAR_ZERO and bottom >= 0:
        axes.set_ylim(0, top * 1.08 or 1)
    elif top > bottom:
        axes.set_ylim(bottom - (top - bottom) * 0.05, top + (top - bottom) * 0.08)

    for run, _, colour in runs if key == "loss" and top > bottom else ():
        steps, values = run.mean_curve("spike").T
        if len(steps):
            marks = _positions(run, steps, x), np.fmin(values, top)
            axes.scatter(
                *marks, marker="x", color=colour if runs[1:] else "red", zorder=3, label="loss spike"
            )
            axes.legend(handles=axes.collections[:1], frameon=False, loc="lower left")


def _by_block(run: RunLog, figure: str) -> dict[str, np.ndarray]:
    """From the first block to the last."""
    return {key.partition("/")[2]: run.mean_curve(key) for key in run.curves if key.startswith(f"{figure}/")}


def _draw_blocks(axes: Axes, figure: str, x: str, runs: list[RunLog], colours: list[str]) -> None:
    """A line for each block: from dark to light with depth or, among several runs, in its run's colour."""
    for run, colour in zip(runs, colours, strict=True):
        curves = _by_block(run, figure)
        shades = colormaps["viridis"](np.linspace(0, 0.9, len(curves)))
        for (block, curve), shade in zip(curves.items(), shades, strict=True):
            style = {"color": colour if runs[1:] else shade, "marker": ".", "label": block}
            _draw_curve(axes, _positions(run, curve[:, 0], x), curve[:, 1], style)
    if len(runs) == 1:
        lines, _ = axes.get_legend_handles_labels()
        some = np.unique(np.linspace(0, len(lines) - 1, 4).round().astype(int))
        axes.legend(handles=[lines[index] for index in some], frameon=False, fontsize=8)
    if axes.dataLim.y1 > 30 * axes.dataLim.minposy:
        axes.set_yscale("log", nonpositive="mask")  # A rate of zero gives updates of zero.
        axes.yaxis.set_minor_formatter("")
    axes.yaxis.set_major_formatter("{x:g}")


def _label_x(axes: Axes, x: str) -> None:
    axes.set_xlabel(_TOTALS[x][1] if x in _TOTALS else "step")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=x != "time"))
    if x == "flops":  # models of different sizes lie far apart
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(LogFormatter())  # the default writes LaTeX, which is turned off
    if x in ("tokens", "flops"):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _positions(run: RunLog, steps: np.ndarray, x: str) -> np.ndarray:
    if x == "step":
        return steps
    totals = run.running_total(_TOTALS[x][0])
    if not len(totals) or not totals[-1, 1]:
        raise DataError(f"{run.folder} has no record of its {_TOTALS[x][1]}. Choose another --x.")
    return np.interp(steps, totals[:, 0], totals[:, 1], left=0)


def _usual_top(curves: Sequence[np.ndarray], reach: float = 1) -> float:
    """The highest value to show, so that neither a spike nor a run that diverges flattens the rest.

    It lies at most `reach` times the usual curve's height above that curve.
    """
    # Up to three quarters of the runs may have diverged. A curve's start is never an outlier.
    highs = sorted(max(np.percentile(values, 95), values[0]) for values in curves)
    usual, values = highs[len(highs) // 4], np.concatenate(curves)
    limit = usual + max(reach * (usual - values.min()), abs(usual) / 2)
    return float(values[values <= limit].max())


def _draw_curve(axes: Axes, positions: np.ndarray, values: np.ndarray, style: Style) -> None:
    if len(values) > _MOST_POINTS:
        axes.plot(positions, values, color=style["color"], alpha=0.15, linewidth=0.5)
        positions, values = (
            np.array([window.mean() for window in np.array_split(series, _MOST_POINTS)])
            for series in (positions, values)
        )
    if len(values) >= 30:
        style = style | ({"marker": None} if style["marker"] == "." else {"markevery": 0.1})
    axes.plot(positions, values, linewidth=1.3, markersize=5, **style)


def _swept_settings(runs: list[RunLog]) -> list[tuple[str, list[Any]]]:
    """The setting for a sweep's axis, which is a number, and any other that varies. Or nothing.

    Settings that always change together, such as a model's width and its heads, count as one.
    """
    groups: dict[tuple[int, ...], list[tuple[str, list[Any]]]] = {}
    for key, values in differing_settings(runs).items():
        groups.setdefault(tuple(map(values.index, values)), []).append((key, values))
    swept = []
    for members in groups.values():
        key, values = max(members, key=lambda member: _are_numbers(member[1]))
        swept.append((key if len(members) == 1 else f"{key} (and {len(members) - 1} more)", values))
    swept.sort(key=lambda each: (_are_numbers(each[1]), len(set(each[1]))), reverse=True)
    return swept if len(swept) in (1, 2) and _are_numbers(swept[0][1]) else []


def _are_numbers(values: list[object]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _draw_sweep(axes: Axes, runs: list[RunLog], swept: list[tuple[str, list[Any]]], metric: str) -> None:
    """The final figure over one setting, with a line for each value of the other."""
    (name, positions), (other, series) = swept[0], swept[1] if len(swept) > 1 else ("", [""] * len(runs))
    finals = np.array([run.final(metric) for run in runs])
    finite = finals[np.isfinite(finals)]
    top = finite.max(initial=0)
    if len(finite) and lower_is_better(metric):
        top = _usual_top(list(finite[:, None]), reach=3)
    distinct = sorted(set(series), key=lambda value: (0, value) if _are_numbers([value]) else (1, str(value)))
    # Not the runs' colours, which mean something else.
    for value, colour in zip(distinct, colormaps["copper"](np.linspace(0, 0.9, len(distinct))), strict=True):
        own = sorted(
            (positions[index], finals[index]) for index in range(len(runs)) if series[index] == value
        )
        places, values = np.array(own).T
        shown = values <= top
        axes.plot(places[shown], values[shown], "o-", color=colour, label=str(value))
        # A run that diverged, or that lacks the figure, is a triangle at the top.
        edge: Style = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
        axes.plot(places[~shown], np.ones(sum(~shown)), "^", color=colour, **edge)
    if min(positions) > 0 and max(positions) >= 4 * min(positions):
        axes.set_xscale("log")
        axes.minorticks_off()
    ticks = sorted(set(positions))[:: math.ceil(len(set(positions)) / 7)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=8)
    axes.set_xlabel(name)
    axes.set_title(f"{_title(metric)}, at the end", loc="left", fontsize=11)
    if other:
        axes.legend(title=other.rpartition(".")[2], frameon=False, fontsize=9, title_fontsize=9)
