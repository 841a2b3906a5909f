"""Exact attention that never holds all the scores."""
