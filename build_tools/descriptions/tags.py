"""The git tags that name a release."""

from packaging.version import InvalidVersion, Version

RELEASE_TAGS = "vX.Y, vX.Y.Z, vX.Y.ZrcN or vX.Y.Z.postN"


def release_version(tag: str) -> Version | None:
    """The version of v1.2 or v1.2.3, or of a pre- or post-release of one in any spelling that pip knows."""
    try:
        version = Version(tag)
    except InvalidVersion:
        return None
    is_plain = len(version.release) in (2, 3) and not (version.is_devrelease or version.local or version.epoch)
    return version if tag.startswith("v") and tag == tag.strip() and is_plain else None
