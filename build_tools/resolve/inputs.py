"""Resolving locks/inputs.json: the exact files behind the lists of packages, and torch's headers."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import rattler
import rattler.exceptions
from packaging.requirements import Requirement
from packaging.version import Version

from build_tools.descriptions.derived import python_tag
from build_tools.descriptions.locks import KINDS, InputsFile, LockedFile, LockedTorch, ProcessorLocks
from build_tools.descriptions.pins import Pins
from build_tools.descriptions.target import ARM, PROCESSORS, X86
from build_tools.fetch import torch_headers
from build_tools.fetch.condarc import read_condarc
from build_tools.fetch.index import IndexFile, list_files
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import unpack_nccl
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.files import fingerprint, sha256_file

# The oldest machine that the tools must run on, whatever machine resolves them.
_OLDEST_MACHINE = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


def resolve_inputs(pins: Pins, store: Store, previous: InputsFile, bumped_torch: str | None) -> InputsFile:
    """Lock what the pins name. Whatever `previous` locked for the same pins is kept, so indexes cannot move it."""
    sections = {each: _resolve_section(pins, each, store, previous.section(each)) for each in pins.processors}
    torch = _resolve_torch(pins, store, previous.torch, bumped_torch) if pins.tool else None
    return InputsFile(**vars(sections[X86]), aarch64=sections.get(ARM), torch=torch)


def newest_torch(pins: Pins, store: Store) -> str:
    """Its headers have the most to offer, and compile for the oldest torch that the project accepts."""
    wheels = [file for file in list_files("torch", store.client) if file.is_linux_wheel(X86) and not file.yanked]
    if not (releases := list(pins.torch_range.filter(file.version.public for file in wheels))):
        raise UsageError(f"no configured index offers torch{pins.torch_range} for Linux. Check `pip config list`.")
    return max(releases, key=Version)


def _resolve_torch(pins: Pins, store: Store, old: LockedTorch | None, bumped: str | None) -> LockedTorch:
    kept = old.version if old and old.version in pins.torch_range else None
    version = bumped or pins.versions.get("torch") or kept or newest_torch(pins, store)
    if version not in pins.torch_range:
        raise UsageError(f"the project depends on torch{pins.torch_range}, which {version} is not. Choose one that is.")
    version = Version(version).public  # Every build of a release has the same headers.
    if not (torch := old) or torch.version != version:
        log.info("Resolving the headers of torch %s", version)
        with store.cache.scratch() as scratch:
            wheel = torch_headers.torch_wheels(store, version)[0]
            torch = LockedTorch(version, torch_headers.extract_headers(store, wheel, scratch / "headers"), {})
    if not any(lock.endswith("-cpu") for lock in pins.lock_groups):
        return torch
    if bumped or not torch.cpu_wheels:
        torch = replace(torch, cpu_wheels=_cpu_torch(version, store) | torch.cpu_wheels)
    if not torch.cpu_wheels:
        log.warning(
            f"Warning: no CPU build of torch {version} is locked, so every machine will take the CUDA build.\n"
            f"Name a page that has one in PIP_FIND_LINKS, then run {how_to('pins', '--bump torch==' + version)}."
        )
    return torch


def _resolve_section(pins: Pins, processor: str, store: Store, old: ProcessorLocks) -> ProcessorLocks:
    section = ProcessorLocks({}, {})
    for kind in KINDS:
        for name, specs in pins.unpacked(kind, processor).items():
            if not (locked := old.lists(kind).get(name)) or locked["from"] != specs:
                log.info("Resolving %s for %s", ", ".join(specs), processor)
                is_conda = kind == "conda"
                files = conda_packages(specs, processor, store) if is_conda else _wheels(pins, specs, processor, store)
                locked = {"from": specs, "files": files}
            section.lists(kind)[name] = locked
    if "nccl" not in section.wheels:
        return section
    kept = old.nccl_library_sha256 if old.wheels.get("nccl") == section.wheels["nccl"] else None
    sha256 = kept or sha256_file(unpack_nccl(store, section.wheels["nccl"]["files"][0])[0])
    return replace(section, nccl_library_sha256=sha256)


def linux_wheels(name: str, version: str, processor: str, store: Store) -> list[IndexFile]:
    """The wheels of a release that suit Linux on a processor, or an error that says why there are none."""
    files = list_files(name, store.client)
    release = [file for file in files if file.version == Version(version)]
    if not release:
        newest = ", ".join(map(str, sorted({file.version for file in files})[-5:])) or "none"
        raise UsageError(f"there is no such release as {name}=={version} on the configured indexes. Newest: {newest}.")
    if not (wheels := [file for file in release if file.is_linux_wheel(processor)]):
        cure = "" if processor == X86 else f", or replace its list in [tool.pinion.{processor}.wheels]"
        raise UsageError(f"{name}=={version} has no wheel for Linux on {processor}. Choose one that has{cure}.")
    return wheels


def _wheels(pins: Pins, specs: list[str], processor: str, store: Store) -> list[LockedFile]:
    locked, python = [], pins["python"]
    for requirement in map(Requirement, specs):
        version = str(requirement.specifier).removeprefix("==")
        wheels = linux_wheels(requirement.name, version, processor, store)
        wheel = min(wheels, key=lambda file: (f"-{python_tag(python)}-" not in file.filename, file.filename))
        locked.append(LockedFile(requirement.name, version, wheel.filename, store.sha256_of(wheel)))
    return locked


def _cpu_torch(version: str, store: Store) -> dict[str, str]:
    wheels = [file for file in list_files("torch", store.client, strict=False) if file.version.public == version]
    wheels = [file for file in wheels if any(map(file.is_linux_wheel, PROCESSORS))]
    return {wheel.filename: store.sha256_of(wheel) for wheel in wheels if wheel.version.local == "cpu"}


def conda_packages(specs: list[str], processor: str, store: Store) -> list[LockedFile]:
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in _OLDEST_MACHINE.items()
    ]
    with _conda_forge(processor, store) as (channel, subdirs, gateway):
        records = asyncio.run(rattler.solve([channel], specs, gateway, platforms=subdirs, virtual_packages=machine))
    if not all(each.sha256 for each in records):
        raise ToolError("this conda mirror publishes no sha256 hashes. Use one that does.")
    return [
        LockedFile(each.name.normalized, str(each.version), each.file_name, (each.sha256 or b"").hex(), each.subdir)
        for each in sorted(records, key=lambda each: each.name.normalized)
    ]


def conda_versions(name: str, processor: str, store: Store) -> set[str]:
    with _conda_forge(processor, store) as (channel, subdirs, gateway):
        found = asyncio.run(gateway.query([channel], subdirs, [name], recursive=False))
    return {str(record.version) for records in found for record in records}


@contextmanager
def _conda_forge(
    processor: str, store: Store
) -> Iterator[tuple[str, list["rattler.platform.PlatformLiteral"], rattler.Gateway]]:
    channel = read_condarc().channel_urls[0]
    gateway = rattler.Gateway(cache_dir=store.cache.folder("tools") / f"repodata-{fingerprint(channel)}")
    try:
        yield channel, ["linux-64" if processor == X86 else "linux-aarch64", "noarch"], gateway
    except rattler.exceptions.SolverError as error:
        raise UsageError(f"conda-forge has no such release, or none that suits glibc 2.28: {error}") from None
    except Exception as error:  # rattler's errors have no common base class.
        raise ToolError(f"conda-forge could not be read: {error}\nCheck the network and your conda settings.") from None
