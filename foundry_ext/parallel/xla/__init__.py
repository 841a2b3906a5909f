"""SPMD on XLA: TPUs, and the CPU devices that stand in for them."""
