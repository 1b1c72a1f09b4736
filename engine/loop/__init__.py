"""Requests: from text to sequences, step by step, and back to text."""
