"""Choosing what some wheels need beyond what an environment has, in a way that cannot touch its torch.

uv resolves against stand-ins: wheels that hold only an installed package's metadata. So torch has just one version,
and whatever else is installed stays if it can, though no index has it.
"""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from build_tools.audit.installed import Installed
from build_tools.descriptions.host import Host
from build_tools.descriptions.locks import Locks, parse_lock
from build_tools.descriptions.pins import pinned_version
from build_tools.fetch.environments import run_uv
from build_tools.fetch.settings import pip_settings
from build_tools.shipping.environment.packages import applicable
from build_tools.support.errors import ToolError
from build_tools.support.scratch import scratch_folder


def is_met(wanted: Requirement, installed: Installed) -> bool:
    version = installed.version(wanted.name)
    try:
        return version is not None and wanted.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def resolve(
    wheels: Mapping[str, str], host: Host, installed: Installed, torch: str, *, only_wheels: bool
) -> dict[str, Requirement]:
    """What must be installed with them, by name. `wheels` has a requirement on each file, by its name."""
    with scratch_folder() as folder:
        kept = {name: each for name, each in installed.packages.items() if name not in wheels and name != "torch"}
        (links := folder / "installed").mkdir()
        pins = []
        for name, package in kept.items():
            with suppress(InvalidVersion):
                _stand_in(links, name, package.version, package.requires or ())
                pins.append(f"{name}=={package.version}")
        fixed = f"torch @ {_stand_in(folder, 'torch', torch, ()).as_uri()}"
        limits = (each for each in _relied_on([*kept, "torch"], host, installed) if _name(each) not in wheels)
        texts = {
            "wanted.txt": [*wheels.values(), fixed],
            "limits.txt": [f"{each.name}{each.specifier}" for each in limits if _name(each) != "torch"],
            "lock.txt": pins,  # uv prefers what its output already has.
        }
        for name, lines in texts.items():
            (folder / name).write_text("\n".join(lines), encoding="utf-8")
        try:
            run_uv(
                Locks.own(),
                *("pip", "compile", "wanted.txt", "--constraints=limits.txt", "--output-file=lock.txt", "--no-config"),
                *(f"--python={host.python}", f"--find-links={links}", *["--only-binary=:all:"] * only_wheels),
                *map("--find-links={}".format, _users_links()),
                cwd=folder,
            )
        except ToolError as error:
            raise ToolError(
                f"the dependencies cannot be met beside torch {torch} and what else is installed: {error}\n"
                "Nothing was changed. Install the one that it names yourself, or name it too."
            ) from None
        chosen = [locked.requirement for locked in parse_lock((folder / "lock.txt").read_text(encoding="utf-8"))]
    return {
        _name(each): each
        for each in chosen
        if _name(each) not in (*wheels, "torch") and not (pinned_version(each) and is_met(each, installed))
    }


def _users_links() -> list[str]:
    """An option of uv hides the variable of that name."""
    return list(filter(None, pip_settings().uv_variables(False).get("UV_FIND_LINKS", "").split(",")))


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _relied_on(names: Sequence[str], host: Host, installed: Installed) -> Iterator[Requirement]:
    """The requirements of these packages that are met today, such as torch's on NVIDIA's libraries."""
    queue: list[tuple[str, frozenset[str]]] = [(name, frozenset()) for name in names if name in installed.packages]
    for name, extras in queue:
        for each in applicable(installed.packages[name].requires, host, extras):
            if is_met(each, installed):
                yield each
                if each.extras and (further := (_name(each), frozenset(each.extras))) not in queue:
                    queue.append(further)


def _stand_in(folder: Path, name: str, version: str, requires: Iterable[str]) -> Path:
    stem = f"{name.replace('-', '_')}-{Version(version)}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join([*fields, *map("Requires-Dist: {}".format, requires)]))
    return wheel
