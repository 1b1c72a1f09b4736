"""Choosing the exact files that an extension is built with: Python, torch and the project's build requirements."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from build_tools.descriptions.extension import Choices
from build_tools.descriptions.locks import LockedFile, Locks, parse_lock
from build_tools.descriptions.pins import pinned_version
from build_tools.descriptions.target import CUDA_MAJORS
from build_tools.fetch.environments import run_uv
from build_tools.fetch.index import list_files, list_releases
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix
from build_tools.fetch.wheelhouse import supported_tags
from build_tools.making.extension.outcomes import TorchLimitError
from build_tools.resolve.inputs import conda_packages
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint
from build_tools.support.machine import processor
from build_tools.support.scratch import scratch_folder

NEWEST = "newest"
_LOOKUPS = 8  # They mostly wait for the index.
_ADD_CPU_INDEX = (
    "To build for that one, leave out --cuda-archs none, even if the project has no CUDA code. For torch's CPU build, "
    "name the torch/ page of PyTorch's index in PIP_FIND_LINKS"
)


def choose_python(python: str, store: Store) -> list[LockedFile]:
    """conda-forge's, so that its headers are a hashed input, and the same on every machine."""
    release = python.removesuffix("t")
    specs = [f"python={release}", f"python_abi {release}.* *_cp{python.replace('.', '')}"]
    return _remembered(store, specs, lambda: conda_packages(specs, processor(), store))


def choose_torch(version: str, python: str, with_cuda: bool, store: Store) -> list[LockedFile]:
    """torch and all that it needs. Only their metadata is read."""
    if version == NEWEST:
        version = _newest_torch(store)

    def resolve() -> list[LockedFile]:
        wanted, tags = Version(version), supported_tags(python)
        offered = {file.version for file in list_files("torch", store.client) if file.tags.intersection(tags)}
        builds = sorted(each for each in offered if wanted in (each, Version(each.public)))
        # The default index's build has no local version in its name, and has one in torch.__version__.
        if not builds and Version(wanted.public) in offered:
            files = _resolve([f"torch==={wanted.public}"], python, store)
            if printed_version(files) == str(wanted) and with_cuda:
                return files
            if printed_version(files) == str(wanted):
                raise UsageError(f"torch {version} is a CUDA build. Leave out --cuda-archs none.")
            raise UsageError(
                f"the configured indexes have torch {printed_version(files)}, and no {version}. "
                "Name the torch/ page of PyTorch's index for that build in PIP_FIND_LINKS."
            )
        if not builds:
            newest = ", ".join(map(str, sorted(offered)[-5:])) or "none"
            raise UsageError(f"the configured indexes have no torch {version} for Python {python}. Newest: {newest}.")
        if not (suited := [each for each in builds if (each.local == "cpu") != with_cuda]):
            cure = "Add an index with its CUDA build, or use --cuda-archs none" if with_cuda else _ADD_CPU_INDEX
            raise UsageError(f"the configured indexes offer only torch {builds[0]}. {cure}.")
        return _resolve([f"torch==={suited[0]}"], python, store)

    return _remembered(store, ["torch", version, python, with_cuda], resolve)


def _newest_torch(store: Store) -> str:
    """For any Python, so that an older one is never taken in silence."""
    if not (releases := [each for each in list_releases("torch", store.client) if not each.is_prerelease]):
        raise UsageError("the configured indexes have no final release of torch. Check `pip config list`.")
    return max(releases).public


def cuda_release_of(torch: Sequence[LockedFile]) -> str:
    """Such as 13.0, by the runtime that torch depends on. Empty if there is none."""
    runtimes = (file for file in torch if re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", file.name))
    return next((".".join(file.version.split(".")[:2]) for file in runtimes), "")


def printed_version(torch: Sequence[LockedFile]) -> str:
    """As torch.__version__ has it."""
    version, release = _version_of(torch), cuda_release_of(torch)
    return f"{version}+cu{release.replace('.', '')}" if release and "+" not in version else version


def cuda_major_of(torch: Sequence[LockedFile]) -> str:
    """Raises UsageError if no pinned nvcc suits it."""
    release = cuda_release_of(torch)
    if (major := release.partition(".")[0]) not in CUDA_MAJORS:
        kind = f"is built for CUDA {release}" if release else "depends on none of NVIDIA's CUDA wheels"
        raise UsageError(
            f"torch {_version_of(torch)} {kind}, and the pinned compilers are for CUDA {' and '.join(CUDA_MAJORS)}. "
            "Choose another --torch."
        )
    return major


def excludes(requirement: Requirement, torch: Sequence[LockedFile], python: str) -> bool:
    """Whether it is a limit on torch that this one is outside of."""
    if requirement.name.lower() != "torch" or not applies(requirement, python):
        return False
    return bool(requirement.url) or not requirement.specifier.contains(printed_version(torch), prereleases=True)


def overridden_limits(specs: Iterable[str], torch: Sequence[LockedFile], choices: Choices) -> list[str]:
    """For the record. Raises TorchLimitError unless the user lets a project's limit for building be ignored."""
    limits = [each for each in map(_requirement, sorted(specs)) if excludes(each, torch, choices.python)]
    if limits and not choices.ignore_torch_limit:
        raise TorchLimitError("builds", limits[0], _version_of(torch))
    return [f"Ignored the project's limit for building, {limit}" for limit in limits]


def choose_requirements(
    specs: Iterable[str], torch: Sequence[LockedFile], python: str, store: Store
) -> list[LockedFile]:
    """Resolved apart from torch, whose own limits on setuptools, for one, have no bearing on a build."""
    others = [str(each) for each in map(_requirement, sorted(specs)) if each.name.lower() != "torch"]
    chosen = _remembered(store, [others, python], lambda: _resolve(others, python, store, without="torch"))
    return [file for file in chosen if file not in torch]


def _version_of(torch: Sequence[LockedFile]) -> str:
    return next(file.version for file in torch if file.name == "torch")


def _requirement(spec: str) -> Requirement:
    try:
        requirement = Requirement(spec)
    except InvalidRequirement:
        raise UsageError(f"{spec!r} is not a requirement, such as numpy or numpy>=2. Correct it.") from None
    if requirement.url and requirement.name.lower() != "torch":
        raise UsageError(
            f"the build requirement {requirement.name} is an address. Name a release instead, with --patch."
        )
    return requirement


def applies(requirement: Requirement, python: str) -> bool:
    """With no extra, and to the newest release of that Python."""
    release = python.removesuffix("t")
    facts = {"python_version": release, "python_full_version": f"{release}.99", "extra": ""}
    return not requirement.marker or requirement.marker.evaluate(facts)


def _resolve(specs: Sequence[str], python: str, store: Store, without: str = "") -> list[LockedFile]:
    log.info("Resolving %s", ", ".join(specs))
    interpreter: str | Path = sys.executable
    if python.endswith("t"):  # uv learns only from an interpreter that wheels must be free-threaded.
        interpreter = conda_prefix(store, "python", choose_python(python, store)) / "bin/python"
    with scratch_folder() as folder:
        Path(folder, "wanted.txt").write_text("\n".join(specs))
        Path(folder, "excluded.txt").write_text(without)
        try:
            run_uv(
                Locks.own(),
                *("pip", "compile", "wanted.txt", "--excludes=excluded.txt", "--no-config", "--only-binary=:all:"),
                *(f"--python={interpreter}", f"--python-version={python.removesuffix('t')}", "--output-file=lock.txt"),
                f"--python-platform={processor()}-manylinux_2_28",
                cwd=folder,
            )
        except ToolError as error:
            raise UsageError(f"no wheels for Python {python} meet {', '.join(specs)}: {error}") from None
        lock = Path(folder, "lock.txt").read_text()
    tags = supported_tags(python)

    def lock_file(requirement: Requirement) -> LockedFile:
        version = Version(str(pinned_version(requirement)))
        offers = list_files(requirement.name, store.client, strict=False)
        suited = [file for file in offers if file.version == version and file.tags.intersection(tags)]
        if not suited:
            raise ToolError(
                f"no configured index now lists a wheel of {requirement}. Check your mirror, and try again."
            )
        # Of two wheels with the same tags, the one with a build number sorts first, and is the later.
        best = min(suited, key=lambda file: (min(map(tags.index, file.tags.intersection(tags))), file.filename))
        return LockedFile(requirement.name, str(version), best.filename, store.sha256_of(best))

    with ThreadPoolExecutor(_LOOKUPS) as pool:
        return list(pool.map(lock_file, (locked.requirement for locked in parse_lock(lock))))


def _remembered(store: Store, question: Sequence[object], resolve: Callable[[], list[LockedFile]]) -> list[LockedFile]:
    """The same question keeps its answer until the cache is pruned, so a new release changes no build in between."""

    def fill(entry: Path) -> None:
        (entry / "files.json").write_text(json.dumps([asdict(file) for file in resolve()]))

    entry = store.cache.entry("tools", f"resolved-{fingerprint(question, processor())}", fill)
    return [LockedFile(**file) for file in json.loads((entry / "files.json").read_bytes())]
