"""Which wheels an install takes: those asked for, built or from an index, and what they need."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename

from build_tools.audit import declared
from build_tools.audit.archive import open_wheel
from build_tools.audit.installed import Installed, Torch
from build_tools.descriptions.host import Host
from build_tools.fetch.http import redacted
from build_tools.shipping.environment.cure import InstallRequest, git_spec
from build_tools.shipping.environment.dependencies import is_met, resolve
from build_tools.shipping.environment.offers import Index
from build_tools.shipping.environment.packages import applicable
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import expanded

UNCHANGED = "Nothing was changed."
_EXTRAS = re.compile(r"\[([\w.,\s-]*)\]")


@dataclass(frozen=True)
class Builder:
    """How to build a SPEC for this environment, and the options of `install` that say so."""

    build: Callable[[str], Path]
    options: Sequence[str]


@dataclass(frozen=True)
class Wheel:
    path: Path
    extras: Sequence[str]
    request: InstallRequest | None  # unless it has no source to go back to

    @property
    def name(self) -> str:
        return parse_wheel_filename(self.path.name)[0]

    def requirements(self, host: Host) -> list[Requirement]:
        with open_wheel(self.path) as archive:
            return applicable(declared.metadata(archive).get_all("Requires-Dist"), host, self.extras)

    def __str__(self) -> str:
        return f"{self.name}[{','.join(self.extras)}] @ {self.path.as_uri()}"


def requirement(spec: str) -> Requirement:
    try:
        if not ((wanted := Requirement(spec)).url or wanted.marker or spec.endswith((".whl", ".tar.gz", ".zip"))):
            return wanted
    except InvalidRequirement:
        pass
    raise UsageError(f"with --index, name a package as NAME or NAME==VERSION. To build {redacted(spec)}, leave it out.")


def taken(wanted: Requirement, index: Index) -> Wheel:
    # The index may hold the wheel for another torch under another version.
    request = InstallRequest([re.sub(r"\+[\w.]+", "", str(wanted)), "--index", index.address])
    return Wheel(index.wheel(wanted), sorted(wanted.extras), request)


def built(spec: str, builder: Builder) -> Wheel:
    extras = None if expanded(spec).exists() else _EXTRAS.search(spec)
    bare = spec.replace(extras[0], "") if extras else spec
    names, path = re.findall(r"[\w.-]+", extras[1]) if extras else [], expanded(bare)
    if path.suffix == ".whl" and path.is_file():
        if builder.options:
            raise UsageError(f"{path.name} is built already, so {builder.options[0]} cannot apply. Leave it out.")
        try:
            parse_wheel_filename(path.name)
        except ValueError as error:
            raise UsageError(f"{error}. Give the wheel its original name.") from None
        return Wheel(path, names, None)
    wheel = builder.build(bare)
    again = str(path) if path.exists() else _exact_source(wheel)
    # The GPUs go with the machine and its torch, so they are chosen anew each time.
    options = (each for each in builder.options if not each.startswith("--cuda-archs"))
    return Wheel(wheel, names, InstallRequest([again, *options]))


def _exact_source(wheel: Path) -> str:
    """The commit or release that a branch or a bare name stood for."""
    extension = declared.record_of(wheel).extension
    assert extension
    if (origin := extension.origin).git:
        return git_spec(origin.git, origin.commit, origin.subdirectory)
    return "{}=={}".format(*parse_sdist_filename(origin.sdist))


def dependencies_of(
    wheels: dict[str, Wheel], index: Index | None, host: Host, installed: Installed, torch: Torch
) -> list[Requirement]:
    """Those that come from the user's own indexes. Any that `index` has a page for come from it, and join `wheels`."""
    version = installed.version("torch") or torch.version
    while True:
        needed = [each for wheel in wheels.values() for each in wheel.requirements(host)]
        for each in needed:
            if canonicalize_name(each.name) == "torch" and not each.specifier.contains(version, prereleases=True):
                raise ToolError(f"a wheel requires {each}, and this is {version}, which stays. {UNCHANGED}")
        unmet = [
            each
            for each in needed
            if canonicalize_name(each.name) != "torch"
            and (canonicalize_name(each.name) in wheels or each.extras or not is_met(each, installed))
        ]
        if not unmet:
            return []
        ours = (index.names if index else set()) - {*wheels, "torch"}
        private = [each for each in unmet if canonicalize_name(each.name) in ours and not is_met(each, installed)]
        if not private:
            files = {name: str(wheel) for name, wheel in wheels.items()}
            chosen = resolve(files, host, installed, version, only_wheels=index is not None)
            if not (private := [Requirement(name) for name in chosen if name in ours]):
                return list(chosen.values())
        assert index
        wheel = taken(private[0], index)
        wheels[wheel.name] = wheel
