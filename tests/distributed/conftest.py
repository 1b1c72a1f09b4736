"""`python -m build_tools dist_tests` starts one pytest process a model, and sets these options."""

import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--model", help="a hub id or a folder")
    parser.addoption("--stand-in", type=json.loads, help="the transformers config to use if the hub refuses the model")
    parser.addoption("--require-weights", action="store_true", help="fail instead of using the stand-in")
    parser.addoption("--require-gpu", action="store_true", help="fail instead of running on the CPU")


def pytest_configure(config):
    if not config.getoption("model"):
        raise pytest.UsageError("these tests need an installed wheel and a model. Run `nox -s dist_tests`.")
    # The runner sends this on a timeout. With one rank, the model runs in this process.
    faulthandler.register(signal.SIGUSR1, file=sys.__stderr__, all_threads=True)


def pytest_runtest_logreport(report):
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        _add_note((crash.message if crash else report.longreprtext).partition("\n")[0][:400])


_notes = set()


def _add_note(text):
    """Add a line to this model's row of the summary and to its JUnit test case."""
    if text not in _notes and (path := os.environ.get("ENGINE_JOB_NOTES")):
        _notes.add(text)
        with Path(path).open("a", encoding="utf-8") as file:
            print(text, file=file)


@pytest.fixture(scope="session")
def add_note():
    return _add_note
