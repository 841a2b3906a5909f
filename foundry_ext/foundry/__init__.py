"""The only code that imports LLM Foundry, which takes seconds. Import it when a run needs it."""
