"""Read text, cache its tokens, and turn them into batches."""
