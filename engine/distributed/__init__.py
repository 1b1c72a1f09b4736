"""Ranks, their shares of a model, and the collectives between them."""
