"""The pins in pyproject.toml, and the locks that derive from them."""
