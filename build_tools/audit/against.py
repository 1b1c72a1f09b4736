"""Whether a wheel will load in an environment: its tags and requirements, then what each of its binaries needs."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from email.message import Message

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from build_tools.audit import declared
from build_tools.audit.archive import Archive, DamagedMemberError
from build_tools.audit.elf import DamagedLibraryError
from build_tools.audit.installed import Installed, Torch
from build_tools.audit.linking import TORCH_LIBRARY
from build_tools.audit.loader import Binary, Loader, Process, installed_path
from build_tools.audit.needs import Problem, Situation, gpu_runs, problems
from build_tools.audit.report import Report, several, some
from build_tools.audit.scan import Library
from build_tools.descriptions.host import Host
from build_tools.support.errors import UsageError

MAX_SYMBOLS = 2_000_000  # in all binaries, which are held in memory together

# How the builds of one library are told apart, as in libx_cpu.so, libx_cuda126.so and libx_rocm70.so.
_BUILD = re.compile(r"(?:[_-](?:cpu|cuda|cu|rocm|hip|xpu))?(\d*)(?=\.[^/]*$)")


def check_against(
    archive: Archive,
    dist_info: str,
    tags: Collection[Tag],
    libraries: Mapping[str, Library],
    host: Host,
    report: Report,
) -> None:
    installed, metadata = Installed(host.import_path), declared.metadata(archive)
    report.against = {
        "Against": f"{host.python}, Python {host.markers['python_full_version']}",
        "Its torch": _describe(installed.torch),
        "Its GPU driver": f"for CUDA {host.driver_cuda}" if host.driver_cuda else "none",
        "Its GPUs": " ".join(map(str, host.gpus)) or "none",
    }
    if not {str(tag) for tag in tags}.intersection(host.tags):
        best = next((tag for tag in host.tags if "manylinux" in tag), host.tags[0])
        message = f"Its name and {dist_info}/WHEEL say {several(sorted(map(str, tags)))}, and this Python takes {best}"
        report.error("tag", f"{message} and its like. Get the wheel for that.", [f"{dist_info}/WHEEL"])
    for unmet in _unmet(metadata, installed, host):
        report.error("requires", f"{dist_info}/METADATA {unmet}.", [f"{dist_info}/METADATA"])

    binaries = dict(_binaries(archive, libraries, host, report))
    loader = Loader(host, binaries.values(), installed.libraries(without=metadata.get("Name", "")))
    torch = installed.torch if _uses_torch(metadata, libraries) else None
    check_binaries(binaries, libraries, loader, torch, host, report)


def check_binaries(
    binaries: Mapping[str, Binary],
    libraries: Mapping[str, Library],
    loader: Loader,
    torch: Torch | None,
    host: Host,
    report: Report,
) -> None:
    """Those of one package, in a wheel or installed."""
    python = loader.load(list(filter(None, [loader.open(host.python.resolve())])), Process())
    # What `import torch` loads, before any extension.
    entries = (
        [torch.folder / "lib" / name for name in ("libtorch_global_deps.so", "libtorch_python.so")] if torch else []
    )
    before = loader.load(list(filter(None, map(loader.open, entries))), python)
    situation = Situation(host, torch, list(binaries.values()))
    found = {
        name: list(problems(libraries[name], binary, loader.load([binary], before), situation))
        for name, binary in binaries.items()
    }
    _report(_excuse_other_builds(found), report)
    _check_gpus({name: libraries[name] for name in binaries}, host, report)


def _describe(torch: Torch | None) -> str:
    if torch is None:
        return "none"
    return f"{torch.version}, " + (f"for CUDA {torch.cuda_major}" if torch.cuda_major else "without CUDA")


def _unmet(metadata: Message, installed: Installed, host: Host) -> Iterator[str]:
    python = host.markers["python_full_version"].removesuffix("+")
    absent = []
    for field in ("Requires-Python", "Requires-Dist"):
        for text in metadata.get_all(field, []):
            try:
                if field == "Requires-Python":
                    if not SpecifierSet(text).contains(python, prereleases=True):
                        yield f"requires Python {text}, and this is {python}"
                    continue
                wanted = Requirement(text)
                if wanted.marker and not wanted.marker.evaluate({**host.markers, "extra": ""}):
                    continue
                if (version := installed.version(wanted.name)) is None:
                    absent.append(f"{wanted.name}{wanted.specifier}")
                elif not wanted.specifier.contains(version, prereleases=True):
                    yield f"requires {wanted.name}{wanted.specifier}, and {version} is installed"
            except (ValueError, KeyError, RecursionError):
                yield f"has a {field} that cannot be read: {text[:100]!r}"
    if absent:
        yield f"requires what is not installed: {' '.join(absent)}"


def _uses_torch(metadata: Message, libraries: Mapping[str, Library]) -> bool:
    if any(name.startswith("torch/lib/") for name in libraries):  # It is torch, and replaces the one that is there.
        return False
    required = any(re.match(r"torch(?![\w.-])", text, re.IGNORECASE) for text in metadata.get_all("Requires-Dist", []))
    return required or any(TORCH_LIBRARY.fullmatch(name) for each in libraries.values() for name in each.needed)


def _binaries(
    archive: Archive, libraries: Mapping[str, Library], host: Host, report: Report
) -> Iterator[tuple[str, Binary]]:
    """Those for another processor are left to the checks of the tag."""
    symbols = 0
    for member in archive.members:
        if (library := libraries.get(name := member.filename)) and library.machine == host.markers["platform_machine"]:
            try:
                with archive.unpacked(member) as file:
                    binary = Binary.read(file, installed_path(name, host))
            except (DamagedLibraryError, DamagedMemberError) as error:
                report.error("damage", f"{name}: {error}.", [name])
                continue
            if (symbols := symbols + len(binary.defined) + len(binary.undefined)) > MAX_SYMBOLS:
                raise UsageError(f"{report.wheel} has more than {MAX_SYMBOLS} symbols. Check it without --against.")
            yield name, binary


def _excuse_other_builds(found: Mapping[str, list[Problem]]) -> dict[str, list[Problem]]:
    """A package that ships numbered builds of one library chooses among them as it starts, and needs only one."""
    families: dict[str, list[str]] = {}
    for name in found:
        families.setdefault(_BUILD.sub("", name, count=1), []).append(name)
    excused = dict(found)
    for family in families.values():
        numbers = {match[1] for name in family if (match := _BUILD.search(name))} - {""}
        failing = [name for name in family if any(problem.fatal for problem in found[name])]
        if len(numbers) > 1 and (loading := [name for name in family if name not in failing]):
            group = f"a build will not load here, which does no harm if the package chooses {some(loading)}"
            for name in failing:
                excused[name] = [replace(problem, fatal=False, group=group) for problem in found[name]]
    return excused


def _report(found: Mapping[str, list[Problem]], report: Report) -> None:
    """One finding for each problem, with all the members that have it."""
    members: dict[Problem, list[str]] = {}
    for name, each in found.items():
        for problem in each:
            members.setdefault(problem, []).append(name)
    for problem, names in members.items():
        message = f"{several(names)}: {problem.text}"
        if problem.fatal:
            report.error(problem.check, message, names)
        else:
            report.warn("loading", message, names, problem.group)


def _check_gpus(libraries: Mapping[str, Library], host: Host, report: Report) -> None:
    kernels = {name: library for name, library in libraries.items() if library.machine_code or library.ptx}
    if kernels and not host.gpus:
        report.warn("gpu", f"There is no GPU here, so the GPU code of {several(kernels)} will not run.", kernels)
    # A name such as libnccl.so.2 is that of a bundled library, whose code does not stand in for the wheel's own.
    own = {name for name in kernels if name.endswith(".so")} or set(kernels)
    for gpu in host.gpus:
        if lacking := [name for name, library in kernels.items() if not gpu_runs(library, gpu)]:
            # A wheel may well have an extra library for one generation of GPUs.
            add = report.error if own.issubset(lacking) else report.warn
            add("gpu", f"{several(lacking)}: no code runs on this GPU. Get a build for architecture {gpu}.", lacking)
