"""The output head, cross-entropy and z-loss, fused."""
