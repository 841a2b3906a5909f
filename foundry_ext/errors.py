"""Errors that a user can act on. The command line prints these without a traceback."""

import difflib
from collections.abc import Iterable


class FoundryExtError(Exception):
    """A fault whose message names the cause and the remedy."""


class ConfigError(FoundryExtError, ValueError):
    """A setting is unknown, malformed or can't work with the others."""


class DataError(FoundryExtError, ValueError):
    """The training text can't be read or is too small."""


class CheckpointError(FoundryExtError):
    """A checkpoint can't be written or opened."""


class TrainingError(FoundryExtError):
    """The run had to stop."""


def nearest_hint(name: object, valid: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name; empty when nothing is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
