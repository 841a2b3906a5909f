"""Where checkpoints are kept, and which of them are whole."""
