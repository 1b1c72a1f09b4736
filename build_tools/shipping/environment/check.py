"""Which of an environment's torch extensions cannot load there, or were built for another torch. None is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import Distribution
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from build_tools.audit.against import check_binaries
from build_tools.audit.binary import TORCH_LIBRARY, Binary
from build_tools.audit.elf import MAGIC, DamagedLibraryError, Elf
from build_tools.audit.installed import Installed
from build_tools.audit.loader import Loader
from build_tools.audit.report import Report, several
from build_tools.descriptions.host import Host
from build_tools.shipping.environment.packages import applicable, channel_of, files_of, source_tree
from build_tools.shipping.index.channels import needs_of, torch_requirement

_LIBRARY = re.compile(r".*\.so[.\d]*")
_PYTHON = re.compile(r"\.cpython-(\d+t?)-.*")
_NO_DRIVER = "no GPU driver is installed"


@dataclass
class Verdict:
    name: str
    version: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what no other build of it would change
    doubts: list[str] = field(default_factory=list)  # what only its own code could settle
    needs_other_build: bool = False  # and not merely a newer driver


class Checker:
    def __init__(self, host: Host) -> None:
        self.host, self.installed = host, Installed(host.import_path)
        self._loader = Loader(host, [], self.installed.libraries(without=""))

    def extensions(self) -> list[Verdict]:
        return list(filter(None, map(self.verdict, sorted(self.installed.packages))))

    def verdict(self, name: str) -> Verdict | None:
        """None for a package that has no libraries, or nothing to do with torch."""
        package = self.installed.packages[name]
        if name == "torch" or not (paths := _libraries(package)):
            return None
        on_torch = [each for each in applicable(package.requires, self.host) if canonicalize_name(each.name) == "torch"]
        if not (on_torch or any(map(_links_torch, paths.values()))):
            return None
        report = Report(name, size=0, size_limit=0, largest_members=[], declared_tags=[])
        self._check_labels(package.version, torch_requirement(map(str, on_torch)), report)
        binaries = dict(self._read(self._for_this_python(paths, report), report))
        check_binaries(binaries, self._loader.shipping(binaries.values()), self.installed.torch, report)

        doubts = [each.message for each in report.findings if each.group.endswith("must be loaded first")]
        verdict = Verdict(name, package.version, doubts=doubts)
        for finding in (each for each in report.findings if each.severity == "error"):
            # An image is built on a machine with no GPU, and the wheel is none the worse for that.
            if _NO_DRIVER in finding.message:
                verdict.notes.append(finding.message)
            else:
                verdict.problems.append(finding.message)
                verdict.needs_other_build |= finding.check != "driver"
        return verdict

    def _check_labels(self, version: str, requirement: str, report: Report) -> None:
        """Its symbols may all be there, and still mean something else in another torch."""
        if not (torch := self.installed.torch):
            report.error("torch", "It needs torch, which is not installed.")
            return
        try:
            needs, channel = needs_of(Version(version), requirement), channel_of(torch)
        except InvalidVersion:
            return
        if needs.is_tied and needs.home and not needs.fits(channel):
            built_for = " ".join(filter(None, [str(needs.home.torch), needs.home.build and f"({needs.home.build})"]))
            report.error("torch", f"It was built for torch {built_for}, and this is {torch.version}.")
        elif not needs.releases.contains(channel.torch, prereleases=True):
            report.error("torch", f"It requires torch{needs.releases}, and this is {torch.version}.")

    def _for_this_python(self, paths: dict[str, Path], report: Report) -> dict[str, Path]:
        """A source tree may well hold the modules of several."""
        ours = self.host.tags[0].split("-")[1].removeprefix("cp")
        kept = {name: path for name, path in paths.items() if not (m := _PYTHON.search(name)) or m[1] == ours}
        modules = {name.partition(".")[0] for name in kept}
        if lost := [name for name in paths if name.partition(".")[0] not in modules]:
            report.error(
                "tag", f"{several(lost)}: built for another Python than {self.host.markers['python_version']}."
            )
        return kept

    def _read(self, paths: dict[str, Path], report: Report) -> Iterator[tuple[str, Binary]]:
        for name, path in paths.items():
            try:
                with path.open("rb") as file:
                    is_elf = MAGIC.startswith(file.read(len(MAGIC)))  # A linker script has such a name too.
                    library = Binary.read(file, path, gpu_code=True) if is_elf else None
            except OSError as error:
                report.error("damage", f"{name}: {error.strerror}.")
            except DamagedLibraryError as error:
                report.error("damage", f"{name}: {error}.")
            else:
                if library and library.machine == self.host.markers["platform_machine"]:
                    yield name, library


def _libraries(package: Distribution) -> dict[str, Path]:
    """By the names that a wheel would give them. An editable package keeps them in its source tree."""
    found = [(Path(str(package.locate_file(""))), path) for path in files_of(package, ".so")]
    if project := source_tree(package):
        named = (package.read_text("top_level.txt") or "").split()
        for root in (project, project / "src", project / "python"):
            tops = named or [file.parent.name for file in root.glob("*/__init__.py")]
            for top in filter(str.isidentifier, tops):
                found += [(root, path) for path in (*root.glob(f"{top}.*so"), *root.glob(f"{top}/**/*.so"))]
    return {
        str(path.relative_to(root) if path.is_relative_to(root) else path): path
        for root, path in found
        if _LIBRARY.fullmatch(path.name)
    }


def _links_torch(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return any(map(TORCH_LIBRARY.fullmatch, Elf(file).dynamic_strings("DT_NEEDED")))
    except (OSError, DamagedLibraryError):
        return False
