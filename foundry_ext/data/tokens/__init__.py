"""Tokenise documents once, and cache the tokens."""
