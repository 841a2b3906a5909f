"""Write a live run to a checkpoint."""
