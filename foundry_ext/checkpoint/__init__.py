"""Save a run so that it can continue on any hardware, and export it for transformers.

Imports point one way: `manager` and `export` use `save` and `load`, which use `storage`.
"""
