"""Turning the wheel that a backend made into one that says what it is, and has the same bytes everywhere."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from email import message_from_bytes
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.audit.check import check_wheel
from build_tools.audit.fatbin import capabilities
from build_tools.audit.report import Report, some
from build_tools.descriptions.extension import Extension
from build_tools.descriptions.record import Record
from build_tools.descriptions.target import Architecture
from build_tools.fetch.store import Store
from build_tools.making.extension import gpu_code, packages
from build_tools.making.extension.diagnosis import WITH_PKG_RESOURCES
from build_tools.making.extension.loading import Loading
from build_tools.making.extension.old_runtime import OLDEST_GLIBC
from build_tools.making.extension.outcomes import Amendments, StoppedShortError, TorchLimitError
from build_tools.making.extension.shim.files import Compilation, read_journal
from build_tools.making.extension.source import EPOCH
from build_tools.making.extension.tags import honoured_tags
from build_tools.making.extension.workspace import Workspace, installed
from build_tools.making.wheel import sbom
from build_tools.making.wheel.archive import small_member, write_wheel
from build_tools.making.wheel.release import tool_release
from build_tools.support.errors import ToolError
from build_tools.support.files import atomic_write, write_text

NOTES_FILE = "notes.txt"

_ANY_SIZE = 1 << 62
_TARGET_VERSION = re.compile(r"-DTORCH_TARGET_VERSION=0x([0-9a-fA-F]+)")


@dataclass(frozen=True)
class Attempt:
    """One run of a project's backend."""

    recipe: Extension
    amendments: Amendments
    source: Path  # as it was before
    workspace: Workspace
    store: Store


def repack(built: Path, attempt: Attempt, out: Path) -> Path:
    """The finished wheel in `out`, beside a file of what its user should know."""
    recipe, root = attempt.recipe, attempt.workspace.root
    compiled, report = read_journal(root), check_wheel(built, size_limit=_ANY_SIZE)
    name, old, build_number, tags = parse_wheel_filename(built.name)
    torch = Version(recipe.torch_version)
    local = f"torch{torch.public}.{f'cu{recipe.cuda}' if recipe.cuda else 'cpu'}"
    version = Version(f"{old}.{local}" if old.local else f"{old}+{local}")
    stem = f"{name.replace('-', '_')}-{version}"
    dist_info = f"{stem}.dist-info"
    files, executable = _members(built, stem, root)
    kernels = gpu_code.kernel_files(attempt.source / recipe.origin.subdirectory) if recipe.cuda else []
    carried = gpu_code.carried_as_text(kernels, files.values())
    if recipe.cuda:
        gpu_code.require_gpu_code(report, recipe.choices, set(kernels) != carried, compiled, attempt.amendments)
    if not report.real_tag:
        raise StoppedShortError(f"the project built {built.name}, which holds no native library.")

    metadata, limits = _without_torch_limits(files[f"{dist_info}/METADATA"], recipe)
    loading = Loading(files, attempt.workspace)
    loading.require(lambda: _dependencies(metadata, attempt), attempt.amendments)
    pairs, retagged = honoured_tags(tags, recipe.choices.python, loading, root, compiled)
    platform, requirement = _platform(report.real_tag), _torch_requirement(report, torch, compiled)
    undeclared = [WITH_PKG_RESOURCES] * _imports_pkg_resources(files)
    added = (f"Required {each}, since the package imports pkg_resources" for each in undeclared)
    changes = sorted({*recipe.changes, *attempt.amendments.changes, *_changes(compiled), *limits, *retagged, *added})

    fields = "\nRequires-Dist: ".join([f"Version: {version}", requirement, *undeclared])
    files[f"{dist_info}/METADATA"] = re.sub(rb"(?m)^Version: .*", fields.encode(), metadata, count=1)
    fields = "\n".join(f"Tag: {python}-{abi}-{platform}" for python, abi in pairs)
    described = files[f"{dist_info}/WHEEL"].replace(b"Root-Is-Purelib: true", b"Root-Is-Purelib: false")
    files[f"{dist_info}/WHEEL"] = re.sub(rb"(?m)^Tag: .*(\nTag: .*)*", fields.encode(), described, count=1)
    held = report.embedded_architectures.values()
    machine_code = capabilities(Architecture.parse(gpu) for code in held for gpu in code.machine_code)
    ptx = capabilities(Architecture.parse(gpu) for code in held for gpu in code.ptx)
    record = Record.of_extension(
        replace(recipe, changes=changes, machine_code=machine_code, ptx=ptx), str(version), EPOCH, tool_release()
    )
    files[f"{dist_info}/{record.file_name}"] = record.to_json().encode()
    files[f"{dist_info}/sboms/pinion-build.cdx.json"] = sbom.render(record, name)
    files.pop(f"{dist_info}/RECORD", None)

    pythons, abis = (".".join(sorted(set(part))) for part in zip(*pairs, strict=True))
    wheel = out / ("-".join(filter(None, [stem, "".join(map(str, build_number)), pythons, abis, platform])) + ".whl")
    with atomic_write(wheel) as file:
        members = {member: small_member(content, member in executable) for member, content in files.items()}
        write_wheel(file, members, dist_info, EPOCH)
    notes = [f"Changed: {change}." for change in changes] + _audit(wheel)
    notes += gpu_code.left_out([path for path in kernels if path not in carried], attempt.source, root, compiled)
    write_text(out / NOTES_FILE, "\n".join([*notes, f"The wheel requires {requirement}."]))
    return wheel


def _members(built: Path, stem: str, root: Path) -> tuple[dict[str, bytes], set[str]]:
    """Under their new names, and which are executable."""
    files, executable = {}, set()
    try:
        with ZipFile(built) as archive:
            for info in (each for each in archive.infolist() if not each.is_dir()):
                member = re.sub(r"^[^/]+-[^/]+(?=\.(dist-info|data)/)", stem, info.filename)
                files[member] = archive.read(info)
                executable |= {member} if info.external_attr >> 16 & 0o100 else set()
    except BadZipFile as error:
        raise ToolError(f"the project built a damaged wheel ({error}). Build it again.") from None
    if leaky := [member for member, content in files.items() if os.fsencode(root) in content]:
        raise ToolError(
            f"the project wrote its build folder into {some(leaky)}, so no two builds would agree. "
            "Correct that with --patch."
        )
    return files, executable


def _audit(wheel: Path) -> list[str]:
    """Its warnings, less those that `Loading` has settled."""
    findings = check_wheel(wheel, size_limit=_ANY_SIZE).findings
    if errors := "".join(f"\n  {finding}" for finding in findings if finding.severity == "error"):
        raise ToolError(f"{wheel.name} failed its audit:{errors}")
    return [str(each) for each in findings if each.check not in ("libraries", "torch-abi")]


def _changes(compiled: Iterable[Compilation]) -> list[str]:
    """A file that the project only tried, or made in a folder of a random name, must not reach the record by name."""
    files: dict[str, set[str]] = {}
    for each in (each for each in compiled if each.status == 0):
        for change in each.changes:
            files.setdefault(change, set()).update([each.name] * each.is_the_projects)
    return [f"{change} ({some(sorted(names))})" if names else change for change, names in files.items()]


def _requirements(metadata: bytes) -> dict[str, Requirement]:
    try:
        return {text: Requirement(text) for text in message_from_bytes(metadata).get_all("Requires-Dist", [])}
    except InvalidRequirement as error:
        raise ToolError(f"the project has a dependency that no installer can read: {error}") from None


def _without_torch_limits(metadata: bytes, recipe: Extension) -> tuple[bytes, list[str]]:
    """Beside our requirement on torch, one that excludes this torch would let nobody install the wheel."""
    changes, python = [], recipe.choices.python
    for text, wanted in _requirements(metadata).items():
        if packages.excludes(wanted, recipe.torch, python):
            if not recipe.choices.ignore_torch_limit:
                raise TorchLimitError("runs", wanted, recipe.torch_version)
            changes.append(f"Ignored the project's limit for running, {wanted}")
        elif wanted.name.lower() == "torch" and packages.applies(wanted, python):
            if wanted.specifier.contains(recipe.torch_version, prereleases=True):
                continue
            changes.append(f"Left out the requirement {wanted}, since installers know this torch by another version")
        else:
            continue
        metadata = re.sub(rb"(?m)^Requires-Dist: *%b\r?\n" % re.escape(text.encode()), b"", metadata, count=1)
    return metadata, changes


def _imports_pkg_resources(files: Mapping[str, bytes]) -> bool:
    """So that it cannot be imported without. torch brings a setuptools, but a new one has no such module."""
    first = (content for member, content in files.items() if re.fullmatch(r"\w+(/__init__)?\.py", member))
    return any(re.search(rb"(?m)^(import|from) pkg_resources\b", content) for content in first)


def _dependencies(metadata: bytes, attempt: Attempt) -> list[Path]:
    """A folder with the wheel's dependencies beyond torch, if it has any."""
    recipe, python = attempt.recipe, attempt.recipe.choices.python
    wanted = _requirements(metadata).items()
    specs = [text for text, each in wanted if each.name.lower() != "torch" and packages.applies(each, python)]
    files = packages.choose_requirements(specs, recipe.torch, python, attempt.store) if specs else []
    return [installed(files, attempt.workspace.python.resolve(), attempt.store)] if files else []


def _platform(real_tag: str) -> str:
    """No older than the glibc that it was linked against, since a header may have changed where no symbol did."""
    if not real_tag.startswith("manylinux"):
        raise ToolError("the project ships a built library that meets no manylinux policy. Leave it out with --patch.")
    _, major, minor, processor = real_tag.split("_", 3)
    return "manylinux_{}_{}_{}".format(*max((int(major), int(minor)), OLDEST_GLIBC), processor)


def _torch_requirement(report: Report, torch: Version, compiled: Sequence[Compilation]) -> str:
    """torch promises nothing of its C++ symbols, and keeps the stable ABI from the release that a library targets."""
    if report.unstable_torch_symbols:
        return f"torch=={torch.public}"
    targets = (_TARGET_VERSION.search(" ".join(each.words)) for each in compiled if each.is_compiled)
    releases = [
        (int(match[1], 16) >> 56, int(match[1], 16) >> 48 & 255) if match else torch.release[:2] for match in targets
    ]
    # A release candidate comes before its release.
    oldest = max(releases, default=torch.release[:2])
    return f"torch>={torch.public}" if Version("{}.{}".format(*oldest)) > torch else "torch>={}.{}".format(*oldest)
