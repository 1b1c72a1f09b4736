"""Architectures, each with the rules of its family."""
