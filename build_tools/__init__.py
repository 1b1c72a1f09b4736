"""The pipeline that builds, proves and ships GPU wheels. It imports neither `engine` nor torch."""
