import gc
import os

import prerequisites  # noqa: F401 - it reads the variables that are removed below
import pytest
from outcome_notes import OutcomeNotes

_OF_THE_BUILD = ("BUILDKITE", "CI_INDEX_UPLOAD", "ENGINE_REMOTE_CACHE", "ENGINE_SIGNING_")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the container, reproduction, soak and harness tests")
    parser.addoption("--arm-wheel", help="the wheel for the tests marked arm, which otherwise build one")


def pytest_configure(config):
    config.pluginmanager.register(OutcomeNotes())
    # Or the verbs under test would annotate the real build, sign as its agent and fill its shared cache.
    for name in [name for name in os.environ if name.startswith(_OF_THE_BUILD)]:
        del os.environ[name]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ContainersTogether(LoadFileScheduling):
        """Tests of containers share images and count what is left running, so one process takes them all."""

        def _split_scope(self, nodeid):
            file = super()._split_scope(nodeid)
            return "containers" if b"container_base" in (config.rootpath / file).read_bytes() else file

    return ContainersTogether(config, log) if config.option.dist == "loadfile" and config.option.slow else None


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through all that the tests have imported.


def pytest_collection_modifyitems(config, items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        for item in needing_gpu:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def container_base():
    """The name of a base image, once a container runtime and the builder's image are there too."""
    from container_runtime import local_images

    with local_images() as base:
        yield base


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """A clone at that commit, to be read or copied."""
    from checkout import FIRST_RELEASE, ROOT
    from tiny_project import TinyProject

    clone = TinyProject(tmp_path_factory.mktemp("first-release"))
    clone.git("init", "--quiet", "--template=")
    clone.git("fetch", "--quiet", ROOT, FIRST_RELEASE)
    clone.git("checkout", "--quiet", FIRST_RELEASE)
    return clone
