"""Whether a figure gets better as it falls or as it rises. Imports no torch."""

_LOWER_IS_BETTER = ("loss", "entropy", "perplexity", "error", "bits_per", "load_balancing")
_HIGHER_IS_BETTER = ("accuracy", "exact_match", "rouge")


def lower_is_better(figure: str) -> bool:
    """By the figure's name, which may be Composer's or that in metrics.jsonl."""
    return any(word in figure.lower() for word in _LOWER_IS_BETTER)


def known_direction(figure: str) -> str | None:
    """`lower` or `higher`, or None if the name doesn't tell."""
    name = figure.rpartition("/")[2].lower()  # An evaluator's label says nothing of it.
    if lower_is_better(name):
        return "lower"
    return "higher" if any(word in name for word in _HIGHER_IS_BETTER) else None
