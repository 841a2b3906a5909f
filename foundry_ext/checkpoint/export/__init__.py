"""Write a model in transformers' format."""
