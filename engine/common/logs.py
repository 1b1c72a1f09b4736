"""The engine's log."""

import logging
import os

from engine.config import check

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")


def configure() -> None:
    """Log to standard error at ENGINE_LOG_LEVEL, unless the program has set up logging itself."""
    logger = logging.getLogger("engine")
    if level := os.environ.get("ENGINE_LOG_LEVEL"):
        logger.setLevel(check.choice("ENGINE_LOG_LEVEL", level.upper(), _LEVELS))
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logger.level or logging.INFO)


def level_name() -> str:
    """The ENGINE_LOG_LEVEL that comes nearest to this process's level."""
    logger = logging.getLogger("engine")
    return next((name for name in _LEVELS if logger.isEnabledFor(getattr(logging, name))), _LEVELS[-1])
