"""Choosing the exact files that an extension is built with: Python, torch and the project's build requirements."""

import json
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from build_tools.descriptions.locks import LockedFile, Locks, parse_lock
from build_tools.descriptions.pins import pinned_version
from build_tools.descriptions.target import CUDA_MAJORS
from build_tools.fetch.environments import run_uv
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.fetch.wheelhouse import supported_tags
from build_tools.resolve.inputs import conda_packages
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint
from build_tools.support.machine import processor

log = logging.getLogger(__name__)

_LOOKUPS = 8  # They mostly wait for the index.
_ADD_CPU_INDEX = "A build without CUDA takes its CPU build: name PyTorch's index for that in PIP_EXTRA_INDEX_URL"


def choose_python(python: str, store: Store) -> list[LockedFile]:
    """conda-forge's, so that its headers are a hashed input, and the same on every machine."""
    specs = [f"python={python}", f"python_abi {python}.* *_cp{python.replace('.', '')}"]  # not the free-threaded one
    return _remembered(store, specs, lambda: conda_packages(specs, processor(), store))


def choose_torch(version: str, python: str, with_cuda: bool, store: Store) -> list[LockedFile]:
    """torch and all that it needs. Only their metadata is read."""

    def resolve() -> list[LockedFile]:
        wanted, tags = Version(version), supported_tags(python)
        offered = {file.version for file in list_files("torch", store.client) if file.tags.intersection(tags)}
        builds = sorted(each for each in offered if wanted in (each, Version(each.public)))
        if not builds:
            newest = ", ".join(map(str, sorted(offered)[-5:])) or "none"
            raise UsageError(f"the configured indexes have no torch {version} for Python {python}. Newest: {newest}.")
        if not (suited := [each for each in builds if (each.local == "cpu") != with_cuda]):
            cure = "Add an index with its CUDA build, or use --cuda-archs none" if with_cuda else _ADD_CPU_INDEX
            raise UsageError(f"the configured indexes offer only torch {builds[0]}. {cure}.")
        return _resolve([f"torch==={suited[0]}"], python, store)

    return _remembered(store, ["torch", version, python, with_cuda], resolve)


def cuda_major_of(torch: Sequence[LockedFile]) -> str:
    """By the runtime that torch depends on. Raises UsageError if no pinned nvcc suits it."""
    runtime = next((file for file in torch if re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", file.name)), None)
    if not runtime or (major := runtime.version.partition(".")[0]) not in CUDA_MAJORS:
        version = next(file.version for file in torch if file.name == "torch")
        kind = f"is built for CUDA {runtime.version}" if runtime else "depends on none of NVIDIA's CUDA wheels"
        raise UsageError(
            f"torch {version} {kind}, and the pinned compilers are for CUDA {' and '.join(CUDA_MAJORS)}. "
            "Choose another --torch."
        )
    return major


def choose_requirements(
    specs: Iterable[str], torch: Sequence[LockedFile], python: str, store: Store
) -> list[LockedFile]:
    """Resolved apart from torch, whose own limits on setuptools, for one, have no bearing on a build."""
    version, others = next(file.version for file in torch if file.name == "torch"), []
    for requirement in map(_requirement, sorted(specs)):
        if requirement.name.lower() != "torch":
            others.append(str(requirement))
        elif _applies(requirement, python) and not requirement.specifier.contains(version, prereleases=True):
            raise UsageError(
                f"the project builds only with {requirement}, and this is {version}. Choose another --torch."
            )
    chosen = _remembered(store, [others, python], lambda: _resolve(others, python, store, without="torch"))
    return [file for file in chosen if file not in torch]


def _requirement(spec: str) -> Requirement:
    try:
        requirement = Requirement(spec)
    except InvalidRequirement:
        raise UsageError(f"{spec!r} is not a requirement, such as numpy or numpy>=2. Correct it.") from None
    if requirement.url:
        raise UsageError(
            f"the build requirement {requirement.name} is an address. Build from a copy that names a release."
        )
    return requirement


def _applies(requirement: Requirement, python: str) -> bool:
    return not requirement.marker or requirement.marker.evaluate({"python_version": python})


def _resolve(specs: Sequence[str], python: str, store: Store, without: str = "") -> list[LockedFile]:
    log.info("Resolving %s", ", ".join(specs))
    with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
        Path(folder, "wanted.txt").write_text("\n".join(specs))
        Path(folder, "excluded.txt").write_text(without)
        try:
            run_uv(
                Locks.own(),
                *("pip", "compile", "wanted.txt", "--excludes=excluded.txt", "--no-config", "--only-binary=:all:"),
                *(f"--python={sys.executable}", f"--python-version={python}", "--output-file=lock.txt"),
                f"--python-platform={processor()}-manylinux_2_28",
                cwd=Path(folder),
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
