"""What a wheel must hold, worked out from the project alone.

This shares no code with the packer, so that a fault in one shows against the other. It surveys the folders for itself,
and reads pyproject.toml as it is written.
"""

import hashlib
import re
from collections.abc import Iterator
from email import message_from_bytes
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any
from zipfile import Path as ZipPath
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from build_tools.audit.declared import record_of
from build_tools.descriptions.libraries import Library
from build_tools.descriptions.record import FILE_NAME
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.survey import Survey
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import matches, read_text

_FAULTS_SHOWN = 20
_COMPILED = (".cpp", ".cc", ".cxx", ".c++", ".cu")
_ALWAYS_BUNDLED = {
    "PyTorch-LICENSE.txt": {"BSD-3-Clause"},
    "libstdc++-LICENSE.txt": {"GPL-3.0-or-later WITH GCC-exception-3.1"},
}
_BUNDLED_WITH_CUDA = {
    "CUDA-EULA.txt": {"LicenseRef-NVIDIA-Proprietary"},
    "CCCL-LICENSE.txt": {"Apache-2.0", "Apache-2.0 WITH LLVM-exception", "BSD-3-Clause"},
}
_LINK = re.compile(r"!?\[|\](?:\([^()]*\)|: +\S+)?")


class Expectation:
    """Taken before the compilers run, so that editing can go on meanwhile."""

    def __init__(self, inputs: BuildInputs) -> None:
        project, options, root = inputs.project, inputs.options, inputs.project.root.resolve()
        top, self.table, self.version = root / project.package_root, project.pins.project, inputs.tree.source.version
        survey = Survey(root, {top / project.library_folder}, project.is_checkout)
        packages = [path for glob in project.packages for path in top.glob(glob) if path.name.isidentifier()]
        for glob in project.packages:
            if not any(path.match(glob) and path.is_dir() for path in packages):
                key = "tool.setuptools.packages.find.include"
                raise UsageError(f"{key} names {glob!r}, and no folder has that name. Correct it.")
        paths = [path for package in packages for path in survey.walk(package)]
        # Each file of the packages, with the hashes that it may have. A tracked one that is not there has none.
        tracked = [name for name in survey.tracked if project.is_in_package(name) and not (root / name).is_dir()]
        hashes = {name: set[str]() for name in tracked} | survey.hashes(paths)
        self.packaged = {name.removeprefix(project.package_root): hashes[name] for name in hashes}
        self.executable = {name.removeprefix(project.package_root) for name in survey.executable}
        # Only a link into an ignored place brings these.
        self.optional = {path.relative_to(top).as_posix() for path in paths if survey.is_ignored(path.resolve())}
        self.importable = {path.stem for path in top.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}

        native = [path for glob in project.native_folders for each in root.glob(glob) for path in survey.walk(each)]
        units = [path.relative_to(root).as_posix() for path in native if path.suffix in _COMPILED]
        units = [name for name in units if options.architectures or not name.endswith(".cu")]
        taken = {each: {name for name in units if _takes(each, name, options.processor)} for each in project.libraries}
        self.sources = {f"lib{library.name}.so": names for library, names in taken.items() if names}

        generated = [FILE_NAME, *self.sources]
        # The licence file of each work of others, with the licences that it grants.
        self.bundled = _ALWAYS_BUNDLED | (_BUNDLED_WITH_CUDA if options.architectures else {})
        if options.nccl != "none":
            generated.append(f"libnccl.so.{inputs.locked.nccl.version}")
            self.bundled["NCCL-LICENSE.txt"] = {"BSD-3-Clause"}
        self.generated = {f"{project.library_folder}/{name}" for name in generated}
        self.information = {"METADATA", "WHEEL", "RECORD", f"sboms/{project.name}.cdx.json"}
        self.information |= {"entry_points.txt"} if _entry_points(self.table) else set()
        self.information |= {f"licenses/{name}" for name in self.bundled}
        licences = [path for glob in project.licence_files for path in root.glob(glob) if path.is_file()]
        self.licences = survey.hashes(path for path in licences if not survey.is_ignored(path))
        self.readme = "".join(read_text(root / name) for name in project.readme if (root / name).is_file())

    def require(self, wheel: Path) -> None:
        with ZipFile(wheel) as archive:
            dist_info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
            faults = [*self._members(archive, dist_info), *self._metadata(archive, dist_info)]
            faults += self._entry_points(archive, dist_info)
        faults = faults or list(self._sources(wheel))
        if faults:
            shown = "".join(f"\n  {fault}" for fault in faults[:_FAULTS_SHOWN])
            raise ToolError(
                f"{wheel.name} differs from the project in {len(faults)} places:{shown}\n"
                "Correct what is named, or if files were edited just as the build began, build again."
            )

    def _members(self, archive: ZipFile, dist_info: str) -> Iterator[str]:
        held = set(archive.namelist())
        files = self.packaged | {f"{dist_info}/licenses/{name}": hashes for name, hashes in self.licences.items()}
        made = self.generated | {f"{dist_info}/{name}" for name in self.information}
        for name in sorted({*files, *made} - held - self.optional):
            yield f"{name} is missing"
        for name in sorted(held - made):
            if name not in files:
                yield f"{name} is no file of the project"
            elif hashlib.sha256(archive.read(name)).hexdigest() not in files[name]:
                yield f"{name} has other content"
            elif name in self.executable and not archive.getinfo(name).external_attr >> 16 & 0o100:
                yield f"{name} is not executable"

    def _sources(self, wheel: Path) -> Iterator[str]:
        linked = record_of(wheel).sources
        for library, sources in self.sources.items():
            for name in sorted(sources.symmetric_difference(linked.get(library, []))):
                yield f"{library} {'lacks' if name in sources else 'should not hold'} {name}"

    def _metadata(self, archive: ZipFile, dist_info: str) -> Iterator[str]:
        table, text = self.table, archive.read(f"{dist_info}/METADATA")
        header, extras = message_from_bytes(text), table.get("optional-dependencies", {})
        needs = [("", spec) for spec in table.get("dependencies", [])]
        needs += [(canonicalize_name(extra), spec) for extra, specs in extras.items() for spec in specs]
        stated = set(map(Requirement, header.get_all("Requires-Dist", [])))
        for extra, spec in needs:
            if not any(_same_need(Requirement(spec), extra, each) for each in stated):
                yield f"METADATA lacks the requirement {spec}"
        if len(stated) > len(needs):
            yield "METADATA has a requirement that pyproject.toml lacks"
        wanted = {
            "Name": [table["name"]],
            "Version": [self.version],
            "Requires-Python": filter(None, [str(SpecifierSet(table.get("requires-python", "")))]),
            "Provides-Extra": map(canonicalize_name, extras),
            "Summary": filter(None, [table.get("description")]),
            "Keywords": filter(None, [",".join(table.get("keywords", []))]),
            "Classifier": table.get("classifiers", []),
            "Project-URL": [f"{label}, {url}" for label, url in table.get("urls", {}).items()],
            "License-File": [*self.licences, *self.bundled] if "license-files" in table else [],
        }
        lines = text.decode().partition("\n\n")[0].splitlines()
        for key, values in wanted.items():
            if set(values) != {line.partition(": ")[2] for line in lines if line.startswith(f"{key}: ")}:
                yield f"METADATA has another {key} than pyproject.toml"
        if isinstance(own := table.get("license"), str):
            granted = _terms(own).union(*self.bundled.values())
            if _terms(header.get("License-Expression", "")) != granted:
                yield "METADATA has another License-Expression than pyproject.toml and what the wheel bundles"
        # Its links are rewritten for a package index, and all between them stays.
        if not all(piece.strip() in text.decode() for piece in _LINK.split(self.readme)):
            yield "METADATA lacks the readme"

    def _entry_points(self, archive: ZipFile, dist_info: str) -> Iterator[str]:
        wanted = _entry_points(self.table)
        held = PathDistribution(ZipPath(archive, f"{dist_info}/")).entry_points
        for group, name, _ in sorted(wanted ^ {(each.group, each.name, each.value) for each in held}):
            yield f"the entry point {name} in {group} is not as pyproject.toml has it"
        for _, name, target in sorted(wanted):
            path = target.partition(":")[0].strip().replace(".", "/")
            is_ours = path.partition("/")[0] in self.importable
            if is_ours and not any(each.startswith((f"{path}.", f"{path}/")) for each in self.packaged):
                yield f"the entry point {name} names {target}, and the wheel has no such module"


def _entry_points(table: dict[str, Any]) -> set[tuple[str, str, str]]:
    groups = {"console_scripts": table.get("scripts", {}), "gui_scripts": table.get("gui-scripts", {})}
    groups |= table.get("entry-points", {})
    return {(group, name, target.strip()) for group, entries in groups.items() for name, target in entries.items()}


def _takes(library: Library, source: str, processor: str) -> bool:
    is_for_another = any(each.processor not in ("", processor) for each in library.overrides_of(source))
    return matches(source, library.sources) and not matches(source, library.exclude) and not is_for_another


def _terms(expression: str) -> set[str]:
    return {term.strip("()") for term in expression.split(" AND ")}


def _same_need(written: Requirement, extra: str, stated: Requirement) -> bool:
    same = all(getattr(written, part) == getattr(stated, part) for part in ("name", "extras", "specifier", "url"))
    condition = str(stated.marker or "")
    is_for_extra = f'extra == "{extra}"' in condition if extra else "extra ==" not in condition
    return same and is_for_extra and str(written.marker or "") in condition
