"""`foundry-ext check`: work out what a run needs before it starts."""
