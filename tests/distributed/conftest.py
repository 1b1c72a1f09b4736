"""`python -m build_tools dist_tests` starts one pytest process a model, and sets these options."""

import faulthandler
import json
import signal
import sys

import pytest
from outcome_notes import OutcomeNotes


def pytest_addoption(parser):
    parser.addoption("--model", help="a hub id or a folder")
    parser.addoption("--variant", help="what to make of the model first; see tests/support/variants.py")
    parser.addoption("--stand-in", type=json.loads, help="the transformers config to use if the hub refuses the model")
    parser.addoption("--stand-in-only", action="store_true", help="do not ask the hub")
    parser.addoption("--require-weights", action="store_true", help="fail instead of using the stand-in")
    parser.addoption("--require-gpu", action="store_true", help="fail instead of running on the CPU")


def pytest_configure(config):
    if not config.getoption("model"):
        raise pytest.UsageError("these tests need an installed wheel and a model. Run `nox -s dist_tests`.")
    # The runner sends this on a timeout. With one rank, the model runs in this process.
    faulthandler.register(signal.SIGUSR1, file=sys.__stderr__, all_threads=True)
    config.pluginmanager.register(OutcomeNotes(), "outcome-notes")


@pytest.fixture(scope="session")
def add_note(pytestconfig):
    return pytestconfig.pluginmanager.get_plugin("outcome-notes").add_note
