"""Whether a wheel will load in an environment: its tags and requirements, then what each of its binaries needs."""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from email.message import Message

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag

from build_tools.audit.binary import TORCH_LIBRARY, Binary
from build_tools.audit.installed import Installed, Torch
from build_tools.audit.loader import Loader, Process
from build_tools.audit.needs import Problem, problems
from build_tools.audit.report import Report, several, some
from build_tools.descriptions.host import Host

# How the builds of one library are told apart, as in libx_cpu.so, libx_cuda126.so and libx_rocm70.so.
_BUILD = re.compile(r"(?:[_-](?:cpu|cuda|cu|rocm|hip|xpu))?(\d*)(?=\.[^/]*$)")


def check_against(
    metadata: Message, dist_info: str, tags: Set[Tag], binaries: Mapping[str, Binary], host: Host, report: Report
) -> None:
    installed = Installed(host.import_path)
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

    # Those for another processor are left to the checks of the tag.
    native = {name: each for name, each in binaries.items() if each.machine == host.markers["platform_machine"]}
    loader = Loader(host, native.values(), installed.libraries(without=metadata.get("Name", "")))
    check_binaries(native, loader, installed.torch if _uses_torch(metadata, binaries) else None, report)


def check_binaries(binaries: Mapping[str, Binary], loader: Loader, torch: Torch | None, report: Report) -> None:
    """Those of one package, in a wheel or installed. `torch` is the one that they use, if any."""
    python = loader.load(list(filter(None, [loader.open(loader.host.python.resolve())])), Process())
    # What `import torch` loads, before any extension.
    entries = [torch.folder / f"lib/libtorch_{name}.so" for name in ("global_deps", "python")] if torch else []
    before = loader.load(list(filter(None, map(loader.open, entries))), python)
    found = {name: list(problems(each, loader.load([each], before), loader, torch)) for name, each in binaries.items()}
    _report(_excuse_other_builds(found), report)
    _check_gpus(binaries, loader.host, report)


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


def _uses_torch(metadata: Message, binaries: Mapping[str, Binary]) -> bool:
    if any(name.startswith("torch/lib/") for name in binaries):  # It is torch, and replaces the one that is there.
        return False
    required = any(re.match(r"torch(?![\w.-])", text, re.IGNORECASE) for text in metadata.get_all("Requires-Dist", []))
    return required or any(TORCH_LIBRARY.fullmatch(name) for each in binaries.values() for name in each.needed)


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


def _check_gpus(binaries: Mapping[str, Binary], host: Host, report: Report) -> None:
    kernels = {name: binary for name, binary in binaries.items() if binary.machine_code or binary.ptx}
    if kernels and not host.gpus:
        report.warn("gpu", f"There is no GPU here, so the GPU code of {several(kernels)} will not run.", kernels)
    # A name such as libnccl.so.2 is that of a bundled library, whose code does not stand in for the wheel's own.
    own = {name for name in kernels if name.endswith(".so")} or set(kernels)
    for gpu in host.gpus:
        if lacking := [name for name, binary in kernels.items() if not binary.runs_on(gpu)]:
            # A wheel may well have an extra library for one generation of GPUs.
            add = report.error if own.issubset(lacking) else report.warn
            add("gpu", f"{several(lacking)}: no code runs on this GPU. Get a build for architecture {gpu}.", lacking)
