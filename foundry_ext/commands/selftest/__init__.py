"""`foundry-ext selftest`: check this machine's accelerators against the CPU."""
