"""The pipeline that builds, proves and ships the engine. It imports neither `engine` nor torch."""
