"""The distribution's name and core metadata, from pyproject.toml."""

from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version
from pyproject_metadata import ConfigurationError, StandardMetadata

from build_tools.errors import UsageError
from build_tools.pins.declared import Pins


def distribution_stem(pins: Pins, version: str) -> str:
    return f"{canonicalize_name(pins.project['name']).replace('-', '_')}-{Version(version)}"


def core_metadata(pins: Pins, version: str, root: Path) -> bytes:
    """METADATA for a wheel, and PKG-INFO for an sdist. setuptools has no part in it, so its version cannot matter."""
    project = {**pins.project, "version": version, "dynamic": []}
    try:
        return bytes(StandardMetadata.from_pyproject({"project": project}, root).as_rfc822())
    except ConfigurationError as error:
        raise UsageError(f"the [project] table of pyproject.toml is not valid: {error}. Correct it.") from None


def entry_points(pins: Pins) -> bytes:
    scripts = "".join(f"{name} = {target}\n" for name, target in sorted(pins.project["scripts"].items()))
    return f"[console_scripts]\n{scripts}".encode()
