"""The NCCL that a wheel bundles: NVIDIA's own file, or a copy pruned to the wheel's architectures."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from build_tools.audit import fatbin, prune
from build_tools.errors import ToolError
from build_tools.fetch.nccl import unpack_nccl
from build_tools.fetch.store import Store
from build_tools.files import fingerprint
from build_tools.pins.locks import LockedInputs
from build_tools.wheel.options import BuildOptions


@dataclass(frozen=True)
class BundledNccl:
    library: Path
    license: Path
    record: dict[str, Any]


def bundled_nccl(options: BuildOptions, inputs: LockedInputs, store: Store) -> BundledNccl:
    original = unpack_nccl(store, inputs.nccl)
    if (found := store.cache.sha256_of(original.library)) != inputs.nccl_library_sha256:
        raise ToolError(
            f"NCCL's library does not match its pin (sha256 {found}, expected {inputs.nccl_library_sha256}). "
            "Remove locks/inputs.json, and run `nox -s pins`."
        )
    name = f"libnccl.so.{inputs.nccl.version}"
    pruned = options.nccl == "pruned"

    def fill(entry: Path) -> None:
        if pruned:
            architectures = prune.prune(original.library, entry / name, options.architectures)
        else:
            architectures = fatbin.machine_architectures(original.library)
        (entry / "architectures.json").write_text(json.dumps(architectures))

    key = fingerprint(found, prune.REVISION, options.architectures if pruned else None)
    entry = store.cache.entry("libraries", f"nccl-{key}", fill)
    library = entry / name if pruned else original.library
    record = {
        "mode": options.nccl,
        "version": inputs.nccl.version,
        "file": name,
        "sha256": store.cache.sha256_of(library),
        "architectures": json.loads((entry / "architectures.json").read_text()),
    }
    return BundledNccl(library, original.license, record)
