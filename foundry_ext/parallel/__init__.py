"""Devices and ranks: how a model is laid out over them."""
