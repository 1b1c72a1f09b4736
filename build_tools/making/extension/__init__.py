"""Building other projects' torch extensions, with their own build backends and our compilers."""
