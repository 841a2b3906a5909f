"""`check --compile`: trace a run, compile it for a TPU that need not be there, and read the result."""
