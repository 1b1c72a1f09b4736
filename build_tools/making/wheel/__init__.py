"""Assembling the wheel and the sdist, and holding the wheel against the project."""
