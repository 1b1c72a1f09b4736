"""Which channel of an index suits the torch that an environment has."""

from packaging.version import InvalidVersion, Version

from build_tools.audit.installed import Torch
from build_tools.shipping.index.channels import Channel
from build_tools.support.errors import UsageError


def channel_of(torch: Torch) -> Channel:
    try:
        version = Version(torch.version)
    except InvalidVersion:
        raise UsageError(f"{torch.folder / 'version.py'} names no version. Install torch again.") from None
    other = next((name for name in ("rocm", "xpu") if name in (version.local or "")), "cpu")
    # conda's builds call themselves 2.5.1.post306.
    release = version.public if version.is_prerelease else version.base_version
    return Channel(Version(release), f"cu{torch.cuda_major}" if torch.cuda_major else other)
