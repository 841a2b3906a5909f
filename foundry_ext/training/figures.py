"""The one name that each evaluation figure has: in metrics.jsonl, on the console, in loggers and in YAML."""

from numbers import Real

from composer.core import State
from torch import Tensor

_OUR_NAMES = {
    "LanguageCrossEntropy": "eval_cross_entropy",
    "MaskedAccuracy": "eval_accuracy",
    "TokenAccuracy": "eval_accuracy",
    "LanguagePerplexity": None,  # follows from the cross-entropy
}


def figure_name(metric: str) -> str | None:
    """From the metric's name in Composer's state. None for one that isn't recorded."""
    return _OUR_NAMES.get(metric, f"eval_{metric}")


def labelled(figure: str, label: str) -> str:
    """The name that tells one evaluator's figure from another's."""
    return figure if label == "eval" else f"{label}/{figure}"


def is_number(value: object) -> bool:
    """Whether a metric's result fits in metrics.jsonl. Some are tables."""
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)


def evaluation_figures(state: State) -> dict[str, float]:
    """Those of the evaluator that has just ended."""
    figures = {}
    for metric in state.eval_metrics[state.dataloader_label]:
        value, name = state.eval_metric_values[metric], figure_name(metric)
        if name and is_number(value):
            figures[name] = float(value)
    return figures
