"""Everything that a build reads, gathered and checked before any work starts."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from build_tools.errors import ToolError
from build_tools.fetch import torch_headers
from build_tools.fetch.store import Store
from build_tools.files import ROOT, content_digest, fingerprint
from build_tools.machine import requested_jobs
from build_tools.native.toolchain import Toolchain, pinned_toolchain, system_toolchain
from build_tools.pins.declared import Pins, read_pins
from build_tools.pins.derived import require_no_drift
from build_tools.pins.locks import LockedFile, LockedInputs, read_inputs
from build_tools.wheel.options import BuildOptions
from build_tools.wheel.source import Source, identify
from build_tools.wheel.tree import read_tree

# The libraries whose output ends up in the wheel.
_WRITERS = ("cyclonedx-python-lib", "packaging", "pyproject-metadata", "setuptools-scm", "zlib-ng")


@dataclass(frozen=True)
class BuildInputs:
    root: Path
    options: BuildOptions
    tree: dict[str, bytes]
    source: Source
    pins: Pins
    locked: LockedInputs
    toolchain: Toolchain
    store: Store

    @property
    def fingerprint(self) -> str:
        """Equal for two builds only if they give the same wheel."""
        source, options = self.source, self.options
        return fingerprint(
            *(content_digest(self.tree), source.version, source.commit, source.dirty, source.timestamp),
            *(options.nccl, options.architectures, self.toolchain.identity, self.toolchain.cuda_identity),
        )

    @property
    def downloads(self) -> list[LockedFile]:
        files = [*self.toolchain.downloads, *([self.locked.nccl] if self.options.nccl != "none" else [])]
        return list(dict.fromkeys(files))

    def missing_downloads(self) -> list[str]:
        missing = [file.filename for file in self.downloads if not self.store.cached(file.sha256)]
        if not self.store.cache.find("downloads", torch_headers.cache_key(self.locked.torch_headers_sha256)):
            missing.append(f"the headers of torch {self.locked.torch_version}")
        return missing


def gather_inputs(options: BuildOptions, root: Path = ROOT) -> BuildInputs:
    requested_jobs()  # A bad value would otherwise show only after the downloads.
    pins = read_pins(root)
    require_no_drift(root)
    tree = read_tree(root)
    source = identify(root, tree)
    if options.release:
        source.require_release()
    if options.toolchain == "pinned":
        require_pinned_writers(pins)
    locked = read_inputs(root)
    describe = pinned_toolchain if options.toolchain == "pinned" else system_toolchain
    toolchain = describe(locked, cuda=bool(options.architectures))
    inputs = BuildInputs(root, options, tree, source, pins, locked, toolchain, Store(offline=options.offline))
    if options.offline:
        inputs.store.require_online(inputs.missing_downloads())
    return inputs


def fill_cache(options: BuildOptions, root: Path = ROOT) -> None:
    """Download all that this build needs. The cache's downloads/ folder is then enough to build offline."""
    inputs = gather_inputs(options, root)
    for file in inputs.downloads:
        inputs.store.fetch(file)
    torch_headers.torch_headers(inputs.store, inputs.locked.torch_version, inputs.locked.torch_headers_sha256)


def require_pinned_writers(pins: Pins) -> None:
    for name in _WRITERS:
        if (installed := metadata.version(name)) != pins[name]:
            raise ToolError(
                f"{name} {installed} is installed, and a reproducible build needs the pinned {pins[name]}. "
                "Build with nox, or with pip's build isolation left on."
            )
