"""Assembles a run and drives it."""
