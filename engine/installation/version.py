"""The release that is installed."""

from importlib import metadata


def installed_version() -> str | None:
    try:
        return metadata.version("pinion-engine")
    except metadata.PackageNotFoundError:
        return None
