"""Choose an attention backend and adapt Hugging Face layers to it."""
