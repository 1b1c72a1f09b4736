"""Read wheels and the libraries in them without running any of their code."""
