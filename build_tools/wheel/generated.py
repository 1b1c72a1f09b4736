"""What a build adds to the package, all of it in engine/lib/: the kernels, NCCL and the build record."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from build_tools import files
from build_tools.audit.declared import RECORD_FORMAT_VERSION, RECORD_MEMBER
from build_tools.native.libraries import compile_libraries
from build_tools.timing import Timings
from build_tools.wheel.inputs import BuildInputs
from build_tools.wheel.nccl import bundled_nccl
from build_tools.wheel.tree import GENERATED, under

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generated:
    libraries: dict[str, Path]  # by file name; they lie in the cache
    nccl_license: Path | None
    record: dict[str, Any]


def generate(inputs: BuildInputs, timings: Timings) -> Generated:
    options, source, toolchain = inputs.options, inputs.source, inputs.toolchain
    log.info("Building version %s%s", source.version, "".join(f"\n  Note: {caveat}." for caveat in source.caveats))
    if options.toolchain == "system":
        log.info("  Note: this machine's own compiler is used, so the result is marked as not reproducible.")

    nccl = None
    if options.nccl != "none":
        with timings.phase("nccl"):
            nccl = bundled_nccl(options, inputs.locked, inputs.store)
    kernels = compile_libraries(
        under("csrc", inputs.tree),
        toolchain=toolchain,
        architectures=options.architectures,
        torch_minimum=inputs.pins.torch_minimum,
        inputs=inputs.locked,
        store=inputs.store,
        timings=timings,
    )
    cuda = None
    if architectures := list(options.architectures):
        cuda = {"version": toolchain.nvcc_version, "architectures": architectures, "ptx": architectures[-1]}
    record = {
        "format_version": RECORD_FORMAT_VERSION,
        "version": source.version,
        "commit": source.commit,
        "dirty": source.dirty,
        "source_date_epoch": source.timestamp,
        "reproducible": options.toolchain == "pinned",
        "toolchain": toolchain.record,
        "pins": inputs.pins.versions,
        "torch_minimum": inputs.pins.torch_minimum,
        "torch_headers_sha256": inputs.locked.torch_headers_sha256,
        "cuda": cuda,
        "nccl": nccl and nccl.record,
    }
    libraries = {path.name: path for path in kernels} | ({nccl.record["file"]: nccl.library} if nccl else {})
    return Generated(libraries, nccl.license if nccl else None, record)


def generate_in_place(inputs: BuildInputs) -> None:
    """Fill the checkout's engine/lib/, as an editable install needs."""
    generated = generate(inputs, Timings())
    folder = inputs.root / GENERATED
    for stale in folder.glob("*.so*"):
        if stale.name not in generated.libraries:
            stale.unlink()
    for name, library in generated.libraries.items():
        # Replaced and never overwritten, since a running process may have the old one mapped.
        files.copy(library, folder / name)
    files.write_text(inputs.root / RECORD_MEMBER, files.to_json(generated.record))
