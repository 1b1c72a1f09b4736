"""A real container engine for the tests that need one."""

import pytest

from build_tools.containers import bootstrap, engine
from build_tools.errors import ToolError
from build_tools.pins.declared import read_pins


def require_local_images():
    """Bootstrap the base and builder images unless they are here. Skips where there is no way to."""
    if reason := engine.why_unavailable():
        pytest.skip(reason)
    with engine.connect() as connection:
        if connection.has_image(bootstrap.BASE_IMAGE) and connection.has_image(bootstrap.BUILDER_IMAGE):
            return
        try:
            bootstrap.find_debootstrap()
        except ToolError as error:
            pytest.skip(f"needs the images of `nox -s base_image`. {error}")
        bootstrap.bootstrap(connection, read_pins()["python"], None)
