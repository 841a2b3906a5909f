"""Pure tensor functions. This package imports only torch."""


class FailedTrial(UserWarning):
    """A fast kernel was wrong on this device, or didn't run, and a slower one takes its place."""
