"""What a build adds to the package, all of it in its lib/ folder: the libraries, any NCCL and the build record."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.descriptions.record import FILE_NAME, Cuda, Record
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.nccl import BundledNccl, bundled_nccl
from build_tools.native.libraries import compile_libraries
from build_tools.native.plan import SYMBOLS_SUFFIX
from build_tools.support.console import log
from build_tools.support.files import copy, write_text
from build_tools.support.timing import Timings


@dataclass(frozen=True)
class Generated:
    kernels: list[Path]  # in the cache
    nccl: BundledNccl | None
    record: Record


def generate(inputs: BuildInputs, timings: Timings) -> Generated:
    options, source, toolchain, pins = inputs.options, inputs.source, inputs.plan.toolchain, inputs.project.pins
    log.info("Building version %s%s", source.version, "".join(f"\n  Note: {caveat}." for caveat in source.caveats))
    if not toolchain.is_pinned:
        log.info("  Note: this machine's own compiler is used, so the result is marked as not reproducible.")
    native_inputs, nccl = inputs.native, None
    if options.nccl != "none":
        with timings.phase("nccl"):
            nccl = bundled_nccl(options, inputs.locked, inputs.store)
    cccl = [file.version for file in toolchain.packages.get("cuda", []) if "cuda-cccl" in file.name]
    groups = {group for library in inputs.plan.libraries for group in library.wheels}
    record = Record(
        tool=inputs.tool,
        processor=toolchain.processor,
        cuda=Cuda.of(toolchain.target),
        reproducible=toolchain.is_pinned,
        debug=options.debug,
        toolchain=toolchain.record | ({"cccl": cccl[0]} if cccl else {}),
        pins=pins.versions | {"torch": inputs.locked.torch.version},
        torch_minimum=pins.torch_minimum,
        torch_headers_sha256=inputs.locked.torch.headers_sha256,
        nccl=nccl.record if nccl else None,
        compiled_against={file.name: file.version for group in groups for file in inputs.locked.wheels(group)},
        native_inputs=native_inputs,
        sources={library.file: sources for library, sources in inputs.plan.libraries.items()},
    ).with_source(source)
    return Generated(compile_libraries(inputs.plan, inputs.locked, inputs.store, timings), nccl, record)


def generate_in_place(inputs: BuildInputs) -> None:
    """Fill the checkout's own lib/ folder, as an editable install needs. A debugger finds the symbols there too."""
    generated = generate(inputs, Timings())
    files = {
        path.name + suffix: Path(f"{path}{suffix}") for path in generated.kernels for suffix in ("", SYMBOLS_SUFFIX)
    }
    if generated.nccl:
        files[generated.nccl.record.file] = generated.nccl.locate()
    for name, path in files.items():
        # Replaced and never overwritten, since a running process may have the old one mapped.
        copy(path, inputs.project.library_path / name)
    finish_in_place(inputs.project, files, generated.record)


def finish_in_place(project: Project, libraries: Collection[str], record: Record) -> None:
    """Leave just these libraries in the checkout's lib/ folder, with their record."""
    folder = project.library_path
    for stale in [path for path in folder.glob("*.so*") if path.name not in libraries]:
        stale.unlink()
    write_text(folder / ".gitignore", "*\n")
    write_text(folder / FILE_NAME, record.to_json())
