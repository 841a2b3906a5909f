"""Turn chunks of tokens into inputs and labels."""
