"""A real container runtime for the tests that need one."""

import contextlib

import prerequisites
from checkout import PINS

from build_tools.automation.verbs import base_image
from build_tools.making.wheel.container import BUILDER_IMAGE
from build_tools.support.containers import runtime
from build_tools.support.containers.images import choose_image
from build_tools.support.errors import ToolError


@contextlib.contextmanager
def local_images():
    """Gives the base image. An agent takes what its builds take. Elsewhere, images are bootstrapped for this run."""
    if reason := runtime.why_unavailable():
        prerequisites.missing(reason)
    with contextlib.ExitStack() as afterwards:
        with runtime.connect() as connection:
            base = _provide(connection, afterwards)
        yield base


def _provide(connection, afterwards):
    if prerequisites.ON_BUILDKITE:
        published = f"python:{PINS['python']}-slim"
        return choose_image(connection, given=None, bootstrapped=base_image.BASE_IMAGE, published=published)
    if absent := [image for image in (BUILDER_IMAGE, base_image.BASE_IMAGE) if not connection.has_image(image)]:
        try:
            base_image.find_debootstrap()
        except ToolError as error:
            prerequisites.missing(f"needs the images of `nox -s base_image`. {error}")
        # Left behind, they would stand in for the published images in every later build.
        afterwards.callback(_remove, absent)
        base_image.run(mirror=None)
    return base_image.BASE_IMAGE


def _remove(images):
    with runtime.connect() as connection:
        for image in filter(connection.has_image, images):
            connection.client.images.remove(image, force=True)
