"""The model wrappers, and how their configs and weights are made."""
