"""Optimizers and schedules that work alike on plain tensors, on shards and on XLA."""
