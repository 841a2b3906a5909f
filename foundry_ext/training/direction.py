"""Whether a figure gets better as it falls or as it rises."""

import torch
from composer.callbacks import EarlyStopper, ThresholdStopper
from composer.core import Callback

_LOWER_IS_BETTER = ("loss", "entropy", "perplexity", "error", "bits_per")


def lower_is_better(figure: str) -> bool:
    """By the figure's name, which may be Composer's or that in metrics.jsonl."""
    return any(word in figure.lower() for word in _LOWER_IS_BETTER)


def set_default_direction(callback: Callback) -> None:
    """For a callback that was given no `comp`. Composer's stoppers would want a cross-entropy to rise."""
    if isinstance(callback, EarlyStopper | ThresholdStopper) and lower_is_better(callback.monitor):
        callback.comp_func = torch.less
