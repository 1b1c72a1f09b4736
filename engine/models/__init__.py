"""Architectures, and the files that a model comes in."""
