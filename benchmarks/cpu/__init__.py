"""Pinion on the CPU, beside llama.cpp and transformers."""
