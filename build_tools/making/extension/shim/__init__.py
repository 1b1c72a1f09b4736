"""Stands in for gcc, g++ and nvcc while a project builds. It must start fast, on the standard library alone."""
