"""Save a run so that it can continue on any hardware, and export it for transformers."""
