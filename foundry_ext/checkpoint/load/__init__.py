"""Read a checkpoint into a live run."""
