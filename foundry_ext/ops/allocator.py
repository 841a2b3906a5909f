"""The old name of the allocator part of `tuned_cpu`."""

from foundry_ext.ops.cpu import tuned_cpu as keeping_freed_memory

__all__ = ["keeping_freed_memory"]
