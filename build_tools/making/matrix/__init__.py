"""Building every package of a wheels.toml for every torch and Python that it names."""
