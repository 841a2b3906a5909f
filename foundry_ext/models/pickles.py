"""The warning for files that only torch's own unpickler can read."""

import warnings

import torch

_FIRST_SAFE_TORCH = "2.10"


def warn_if_unpickler_is_unsafe(file: str) -> None:
    if torch.__version__ < _FIRST_SAFE_TORCH:  # torch's version compares by its numbers
        warnings.warn(
            f"{file} is a pickle, and before torch {_FIRST_SAFE_TORCH} a crafted one can run code even under "
            "weights_only (CVE-2026-24747). Open it only if you trust where it came from.",
            stacklevel=2,
        )
