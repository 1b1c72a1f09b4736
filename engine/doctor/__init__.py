"""Checks of an installation against this machine."""
