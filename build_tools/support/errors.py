"""Failures that reach the user as a message. Each one says what went wrong, where, and what to do next."""

from pathlib import Path

IN_CHECKOUT = (Path(__file__).resolve().parents[1] / "_packaging").is_dir()  # which the installed pinion-build lacks


def how_to(verb: str, options: str = "") -> str:
    """A verb's command for a message, as this user would type it."""
    words = ("nox -s", verb, options and f"-- {options}") if IN_CHECKOUT else ("pinion-build", verb, options)
    return f"`{' '.join(words).strip()}`"


class ToolError(Exception):
    """A check, test or build step failed."""

    exit_status = 1


class UsageError(ToolError):
    """The command line or an input is wrong."""

    exit_status = 2
