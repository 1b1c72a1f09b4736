"""Runs commands one at a time, each in a process tree that is gone before the next one starts."""

from build_tools.support.isolation.job import DEFAULT_TIMEOUT, NOTE_VARIABLE, Job, Result, Status
from build_tools.support.isolation.report import pass_on, print_table
from build_tools.support.isolation.runner import exit_on_signals, run_isolated
from build_tools.support.isolation.suite import Suite

__all__ = [
    "DEFAULT_TIMEOUT",
    "NOTE_VARIABLE",
    "Job",
    "Result",
    "Status",
    "Suite",
    "exit_on_signals",
    "pass_on",
    "print_table",
    "run_isolated",
]
