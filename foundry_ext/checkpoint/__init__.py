"""Save a run so that it can continue on any hardware, and export it for transformers.

A run uses `checkpointer`, `resume` and `preemption`. They and `export` build on `save` and `load`, which
build on `storage`.
"""
