"""Silence the libraries' messages that call for no action, one by one, so that real warnings stay."""

import warnings

# The start of each message, with the reason that it can go.
_WARNINGS = {
    # Foundry imports it; the user can do nothing about that.
    r"pkg_resources is deprecated as an API",
}


def quiet_libraries() -> None:
    """Imports nothing heavy, so that it can run before the libraries that warn as they are imported."""
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message=message)
