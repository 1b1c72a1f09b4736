"""The NCCL that a wheel bundles: NVIDIA's own file, or a copy pruned to the wheel's architectures."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from build_tools.audit import fatbin
from build_tools.descriptions.locks import LockedInputs
from build_tools.descriptions.record import NcclRecord
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import unpack_nccl
from build_tools.making.wheel.options import BuildOptions
from build_tools.native import prune
from build_tools.support import manifest
from build_tools.support.errors import ToolError
from build_tools.support.files import fingerprint


@dataclass(frozen=True)
class BundledNccl:
    locate: Callable[[], Path]  # Checking the library takes a moment, and a wheel mostly has it packed already.
    license: Path
    record: NcclRecord


def bundled_nccl(options: BuildOptions, locked: LockedInputs, store: Store) -> BundledNccl:
    name, pruned = f"libnccl.so.{locked.nccl.version}", options.nccl == "pruned"
    key = fingerprint(
        locked.nccl, locked.nccl_library_sha256, (prune.REVISION, options.architectures) if pruned else None
    )

    def write_pruned(entry: Path) -> None:
        prune.prune(_original(locked, store)[0], entry / name, options.architectures)

    def locate() -> Path:
        if pruned:
            return store.cache.entry("libraries", f"nccl-pruned-{key}", write_pruned) / name
        return _original(locked, store)[0]

    def describe(entry: Path) -> None:
        library = locate()
        facts = [manifest.sha256_of(library), fatbin.machine_architectures(library)]
        (entry / "facts.json").write_text(json.dumps(facts))
        shutil.copyfile(_original(locked, store)[1], entry / "license")

    entry = store.cache.entry("libraries", f"nccl-facts-{key}", describe)
    sha256, architectures = json.loads((entry / "facts.json").read_bytes())
    record = NcclRecord(
        mode="pruned" if pruned else "full",
        version=locked.nccl.version,
        file=name,
        sha256=sha256,
        architectures=architectures,
    )
    return BundledNccl(locate, entry / "license", record)


def _original(locked: LockedInputs, store: Store) -> tuple[Path, Path]:
    original = unpack_nccl(store, locked.nccl)
    if (found := manifest.sha256_of(original[0])) != locked.nccl_library_sha256:
        raise ToolError(
            f"NCCL's library does not match its pin (sha256 {found}, expected {locked.nccl_library_sha256}). "
            "Remove locks/inputs.json, and run `nox -s pins`."
        )
    return original
