"""Compiling csrc/ into the shared libraries of engine/lib/."""
