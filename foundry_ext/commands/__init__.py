"""One module for each command of `foundry-ext`."""
