"""What a test does when its machine lacks something that docs/ci.md asks of an agent."""

import os
import shutil
import subprocess

import pytest

# Read once: tests/conftest.py then hides the build's variables from the tests.
ON_BUILDKITE = os.environ.get("BUILDKITE") == "true"


def missing(reason):
    """Skip, except on Buildkite, where the step would pass without having tested it."""
    if ON_BUILDKITE:
        pytest.fail(f"this agent lacks a prerequisite of docs/ci.md: {reason}", pytrace=False)
    pytest.skip(reason)


def in_namespace(*options):
    """The words that start a command as root of its own namespaces."""
    prefix = ["unshare", "--map-root-user", *options]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        missing("this machine allows no namespaces")
    return prefix


def without_network():
    return in_namespace("--net")
