"""Settings of the process that make training on a CPU faster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from foundry_ext.ops.allocator import keeping_freed_memory
from foundry_ext.ops.products import fastest_products


@contextmanager
def tuned_cpu() -> Iterator[None]:
    """Use the fastest allocator and matmul for this processor within the block."""
    with keeping_freed_memory(), fastest_products():
        yield
