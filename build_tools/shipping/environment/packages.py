"""What an installed package requires, which files it has, and which build of torch is there."""

import csv
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path

from msgspec import DecodeError, Struct, json
from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from build_tools.audit.installed import Torch
from build_tools.descriptions.host import Host
from build_tools.fetch.http import local_path
from build_tools.shipping.index.channels import Channel
from build_tools.support.errors import UsageError


class _Vcs(Struct):
    vcs: str
    commit_id: str


class _Folder(Struct):
    editable: bool = False


class DirectUrl(Struct):
    """Where an installer says that a package came from, if not from an index (PEP 610)."""

    url: str
    subdirectory: str = ""
    vcs_info: _Vcs | None = None
    dir_info: _Folder | None = None

    @classmethod
    def of(cls, package: Distribution) -> "DirectUrl | None":
        try:
            return json.decode(package.read_text("direct_url.json") or "", type=cls)
        except DecodeError:
            return None


def source_tree(package: Distribution) -> Path | None:
    """Of one that is installed for editing, by pip or by `setup.py develop`."""
    if (direct := DirectUrl.of(package)) and direct.dir_info and direct.dir_info.editable:
        return local_path(direct.url)
    root = Path(str(package.locate_file("")))
    is_egg_info = package.read_text("RECORD") is None
    return next((each for each in (root, root.parent) if is_egg_info and (each / "setup.py").is_file()), None)


def applicable(texts: Iterable[str] | None, host: Host, extras: Collection[str] = ()) -> list[Requirement]:
    """The requirements that count in this environment, without their markers."""
    found = []
    for text in texts or ():
        with suppress(ValueError, KeyError):  # No installer would have followed it.
            each = Requirement(text)
            if not each.marker or any(each.marker.evaluate({**host.markers, "extra": name}) for name in ("", *extras)):
                each.marker = None
                found.append(each)
    return found


def files_of(package: Distribution, ending: str = "") -> list[Path]:
    """Those that its installer listed, with `ending` in their names. `Distribution.files` takes seconds over torch."""
    if (record := package.read_text("RECORD")) is None:
        names: Iterable[object] = (file for file in package.files or () if ending in file.name)
    else:
        names = (row[0] for row in csv.reader(line for line in record.splitlines() if ending in line) if row)
    root = str(package.locate_file(""))
    return [Path(os.path.normpath(Path(root, str(name)))) for name in names]


def channel_of(torch: Torch) -> Channel:
    """The one of an index that suits this torch."""
    try:
        version = Version(torch.version)
    except InvalidVersion:
        raise UsageError(f"{torch.folder / 'version.py'} names no version. Install torch again.") from None
    other = next((name for name in ("rocm", "xpu") if name in (version.local or "")), "cpu")
    # conda's builds call themselves 2.5.1.post306.
    release = version.public if version.is_prerelease else version.base_version
    return Channel(Version(release), f"cu{torch.cuda_major}" if torch.cuda_major else other)
