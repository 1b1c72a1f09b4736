"""Assembling the wheel and the sdist."""
