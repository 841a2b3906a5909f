"""Estimates a run's memory without making its weights, for `check` and for the microbatch size."""
