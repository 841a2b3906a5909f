"""The old name of the matmul part of `tuned_cpu`."""

from foundry_ext.ops.cpu import tuned_cpu as fastest_products

__all__ = ["fastest_products"]
