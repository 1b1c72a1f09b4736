"""What a build adds to the package, all of it in its lib/ folder: the libraries, any NCCL and the build record."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from build_tools.audit import fatbin
from build_tools.descriptions.locks import LockedInputs
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import FILE_NAME, Bundled, Cuda, Record
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import unpack_nccl
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.making.wheel.options import BuildOptions
from build_tools.native import prune
from build_tools.native.plan import SYMBOLS_SUFFIX
from build_tools.native.runner import compile_libraries
from build_tools.support import manifest
from build_tools.support.console import log
from build_tools.support.errors import ToolError, how_to
from build_tools.support.files import chunks, copy, fingerprint, write_files


@dataclass(frozen=True)
class Nccl:
    """The one that a wheel bundles: NVIDIA's own file, or a copy pruned to the wheel's architectures."""

    locate: Callable[[], Path]  # Checking the library takes a moment, and a wheel mostly has it packed already.
    licence: Path
    record: Bundled


def generate(inputs: BuildInputs) -> tuple[Record, list[Path], Nccl | None]:
    """The record, the declared libraries as they lie in the cache, and any NCCL."""
    plan, source, pins = inputs.plan, inputs.tree.source, inputs.project.pins
    log.info("Building version %s%s", source.version, "".join(f"\n  Note: {caveat}." for caveat in source.caveats))
    if not (toolchain := plan.toolchain).is_pinned:
        log.info("  Note: this machine's own compiler is used, so the result is marked as not reproducible.")
    nccl, settings = None, pins.settings
    if inputs.options.nccl != "none":
        with inputs.timings.phase("nccl"):
            nccl = bundled_nccl(inputs.options, inputs.locked, inputs.store)
    cccl = [file.version for file in toolchain.packages.get("cuda", []) if "cuda-cccl" in file.name]
    groups = {group for library in plan.libraries for group in library.wheels}
    record = Record(
        tool=inputs.tool,
        processor=toolchain.processor,
        cuda=Cuda.of(toolchain.target),
        reproducible=toolchain.is_pinned,
        debug=plan.debug,
        toolchain=toolchain.record | ({"cccl": cccl[0]} if cccl else {}),
        pins=pins.versions | {"torch": plan.torch.version},
        torch_minimum=pins.torch_minimum,
        torch_headers_sha256=plan.torch.headers_sha256,
        nccl=nccl.record if nccl else None,
        size_limit=(inputs.options.nccl == "full" and settings.size_limit_with_full_nccl) or settings.size_limit,
        compiled_against={file.name: file.version for group in groups for file in inputs.locked.wheels(group)},
        native_inputs=inputs.native,
        sources={library.file: sources for library, sources in plan.libraries.items()},
    )
    return record.with_source(source), compile_libraries(plan, inputs.store, inputs.timings), nccl


def bundled_nccl(options: BuildOptions, locked: LockedInputs, store: Store) -> Nccl:
    wheel, pinned, is_pruned = locked.nccl, locked.nccl_library_sha256, options.nccl == "pruned"
    name = f"libnccl.so.{wheel.version}"
    key = fingerprint(wheel, pinned, (prune.REVISION, options.architectures) if is_pruned else None)

    def original() -> Path:
        if (found := manifest.sha256_of(library := unpack_nccl(store, wheel)[0])) != pinned:
            cure = f"Remove locks/inputs.json, and run {how_to('pins')}."
            raise ToolError(f"NCCL's library does not match its pin (sha256 {found}, expected {pinned}). {cure}")
        return library

    def write_pruned(entry: Path) -> None:
        prune.prune(original(), entry / name, options.architectures)

    def locate() -> Path:
        return store.cache.entry("libraries", f"nccl-pruned-{key}", write_pruned) / name if is_pruned else original()

    def describe(entry: Path) -> None:
        facts = [manifest.sha256_of(library := locate()), fatbin.machine_architectures(library)]
        (entry / "facts.json").write_text(json.dumps(facts))
        copy(unpack_nccl(store, wheel)[1], entry / "license")

    entry = store.cache.entry("libraries", f"nccl-facts-{key}", describe)
    sha256, held = json.loads((entry / "facts.json").read_bytes())
    mode: Literal["pruned", "full"] = "pruned" if is_pruned else "full"
    record = Bundled(mode=mode, version=wheel.version, file=name, sha256=sha256, architectures=held)
    return Nccl(locate, entry / "license", record)


def generate_in_place(inputs: BuildInputs) -> None:
    """Fill the checkout's own lib/ folder, as an editable install needs. A debugger finds the symbols there too."""
    record, kernels, nccl = generate(inputs)
    files = {path.name + suffix: Path(f"{path}{suffix}") for path in kernels for suffix in ("", SYMBOLS_SUFFIX)}
    files |= {nccl.record.file: nccl.locate()} if nccl else {}
    place(inputs.project, {name: chunks(path) for name, path in files.items()}, record)


def place(project: Project, libraries: Mapping[str, Iterable[bytes]], record: Record) -> None:
    """Leave just these libraries in the checkout's lib/ folder, with their record.

    All are replaced or none, so that the record never describes a mixture. A running process keeps the old ones.
    """
    files = {**libraries, ".gitignore": [b"*\n"], FILE_NAME: [record.to_json().encode()]}
    write_files({project.library_path / name: content for name, content in files.items()})
    for stale in [path for path in project.library_path.glob("*.so*") if path.name not in libraries]:
        stale.unlink()
