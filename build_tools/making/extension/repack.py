"""Turning the wheel that a backend made into one that says what it is, and has the same bytes everywhere."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.audit.check import check_wheel
from build_tools.audit.report import Report, some
from build_tools.descriptions.extension import Extension
from build_tools.descriptions.record import Record
from build_tools.making.extension.backend import Compilation
from build_tools.making.extension.diagnosis import variables_hint
from build_tools.making.extension.old_runtime import OLDEST_GLIBC
from build_tools.making.extension.source import EPOCH
from build_tools.making.extension.workspace import SOURCE, Workspace
from build_tools.making.wheel import sbom
from build_tools.making.wheel.archive import small_member, write_wheel
from build_tools.making.wheel.release import tool_release
from build_tools.support.errors import ToolError
from build_tools.support.files import atomic_write, walk, write_text

NOTES_FILE = "notes.txt"

_ANY_SIZE = 1 << 62
_TARGET_VERSION = re.compile(r"-DTORCH_TARGET_VERSION=0x([0-9a-fA-F]+)")


def repack(built: Path, recipe: Extension, workspace: Workspace, compiled: Sequence[Compilation], out: Path) -> Path:
    """The finished wheel in `out`, beside a file of what its user should know."""
    report = check_wheel(built, size_limit=_ANY_SIZE)
    notes = _require_gpu_code(report, recipe, workspace, compiled) if recipe.cuda else []
    if not (report.real_tag or "").startswith("manylinux"):
        why = "its libraries meet no manylinux policy" if report.real_tag else "it holds no native library"
        raise ToolError(f"the project built {built.name}, and {why}. `check_wheel` has nothing to vouch for.")
    name, old, build_number, tags = parse_wheel_filename(built.name)
    torch = Version(recipe.torch_version)
    local = f"torch{torch.public}.{f'cu{recipe.cuda}' if recipe.cuda else 'cpu'}"
    version = Version(f"{old}.{local}" if old.local else f"{old}+{local}")
    stem = f"{name.replace('-', '_')}-{version}"
    pairs = sorted({(tag.interpreter, tag.abi) for tag in tags})
    platform = _platform(str(report.real_tag))

    files = {}
    try:
        with ZipFile(built) as archive:
            for info in (each for each in archive.infolist() if not each.is_dir()):
                member = re.sub(r"^[^/]+-[^/]+(?=\.(dist-info|data)/)", stem, info.filename)
                files[member] = (archive.read(info), bool(info.external_attr >> 16 & 0o100))
    except BadZipFile as error:
        raise ToolError(f"the project built a damaged wheel ({error}). Check the disk's free space.") from None
    if leaky := [member for member, (content, _) in files.items() if os.fsencode(workspace.root) in content]:
        raise ToolError(
            f"the project wrote its build folder into {some(leaky)}, so no two builds would agree. Patch it."
        )
    dist_info = f"{stem}.dist-info"
    requirement = _torch_requirement(report, torch, compiled)
    edits = {
        "METADATA": (rb"(?m)^Version: .*", f"Version: {version}\nRequires-Dist: {requirement}"),
        "WHEEL": (rb"(?m)^Tag: .*(\nTag: .*)*", "\n".join(f"Tag: {python}-{abi}-{platform}" for python, abi in pairs)),
    }
    for member, (pattern, text) in edits.items():
        files[f"{dist_info}/{member}"] = (
            re.sub(pattern, text.encode(), files[f"{dist_info}/{member}"][0], count=1),
            False,
        )
    record = Record.of_extension(recipe, str(version), EPOCH, tool_release())
    files[f"{dist_info}/{record.file_name}"] = (record.to_json().encode(), False)
    files[f"{dist_info}/sboms/pinion-build.cdx.json"] = (sbom.render(record, name), False)
    files.pop(f"{dist_info}/RECORD", None)

    pythons, abis = (".".join(sorted(set(part))) for part in zip(*pairs, strict=True))
    wheel = out / ("-".join(filter(None, [stem, "".join(map(str, build_number)), pythons, abis, platform])) + ".whl")
    with atomic_write(wheel) as file:
        write_wheel(file, {member: small_member(*each) for member, each in files.items()}, dist_info, EPOCH)
    final = check_wheel(wheel, size_limit=_ANY_SIZE)
    if errors := "".join(f"\n  {finding}" for finding in final.findings if finding.severity == "error"):
        raise ToolError(f"{wheel.name} failed its audit:{errors}")
    notes += [str(each) for each in final.findings if each.check not in ("libraries", "torch-abi")]
    write_text(out / NOTES_FILE, "\n".join([*notes, f"The wheel requires {requirement}."]))
    return wheel


def _platform(real_tag: str) -> str:
    """No older than the glibc that it was linked against, since a header may have changed where no symbol did."""
    _, major, minor, processor = real_tag.split("_", 3)
    return "manylinux_{}_{}_{}".format(*max((int(major), int(minor)), OLDEST_GLIBC), processor)


def _torch_requirement(report: Report, torch: Version, compiled: Sequence[Compilation]) -> str:
    """torch promises nothing of its C++ symbols, and keeps the stable ABI from the release that a library targets."""
    if report.unstable_torch_symbols:
        return f"torch=={torch.public}"
    targets = (_TARGET_VERSION.search(" ".join(each.words)) for each in compiled if each.status == 0)
    releases = [
        (int(match[1], 16) >> 56, int(match[1], 16) >> 48 & 255) if match else torch.release[:2] for match in targets
    ]
    return "torch>={}.{}".format(*max(releases, default=torch.release[:2]))


def _require_gpu_code(
    report: Report, recipe: Extension, workspace: Workspace, compiled: Sequence[Compilation]
) -> list[str]:
    source, project = workspace.root / SOURCE, workspace.project
    used = {(source / each.source).resolve() for each in compiled if each.program == "nvcc" and each.status == 0}
    kernels = (path for path in walk(project) if path.suffix == ".cu" and path.resolve() not in used)
    unused = sorted(str(path.relative_to(project)) for path in kernels)
    if not used and not unused:
        raise ToolError("the project has no CUDA sources. If it is meant for the CPU, build it with --cuda-archs none.")
    if not used or not report.embedded_architectures:
        what = "the wheel holds no GPU code" if used else f"it compiled none of its CUDA files, such as {unused[0]}"
        raise ToolError(
            f"the project dropped its CUDA code: {what}. It was told by torch, FORCE_CUDA and nvcc that CUDA is here, "
            f"so it goes by something else.{variables_hint(project)}"
        )
    wanted = [{name.rstrip("af") for name in names} for names in (recipe.choices.architectures, recipe.choices.ptx)]
    for member, code in report.embedded_architectures.items():
        if [{name.rstrip("af") for name in names} for names in (code.machine_code, code.ptx)] != wanted:
            raise ToolError(
                f"{member} holds GPU code for {code}, which is not what was asked for. The project may ship it built, "
                "or link a library that is. Ask for those architectures with --cuda-archs."
            )
    return [f"Note: the project chose not to compile {some(unused)}."] if unused else []
