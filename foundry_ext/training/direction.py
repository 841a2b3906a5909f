"""Whether a figure gets better as it falls or as it rises. Imports no torch."""

_LOWER_IS_BETTER = ("loss", "entropy", "perplexity", "error", "bits_per")


def lower_is_better(figure: str) -> bool:
    """By the figure's name, which may be Composer's or that in metrics.jsonl."""
    return any(word in figure.lower() for word in _LOWER_IS_BETTER)
