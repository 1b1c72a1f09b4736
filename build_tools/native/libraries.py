"""The one compile path: from the content of csrc/ to the shared libraries, through the cache."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from build_tools import files
from build_tools.audit.elf import Elf
from build_tools.errors import ToolError, UsageError
from build_tools.fetch.store import Store
from build_tools.fetch.torch_headers import torch_headers
from build_tools.native.architectures import OLDEST, number
from build_tools.native.plan import CPU_LIBRARY, CUDA_LIBRARY, TORCH_INCLUDE, plan
from build_tools.native.runner import run_plan
from build_tools.native.toolchain import Toolchain
from build_tools.pins.locks import LockedInputs
from build_tools.process import run
from build_tools.timing import Timings

log = logging.getLogger(__name__)

_OUR_SYMBOLS = ("_ZN6pinion", "_ZNK6pinion")


def compile_libraries(
    sources: Mapping[str, bytes],
    *,
    toolchain: Toolchain,
    architectures: Sequence[str],
    torch_minimum: str,
    inputs: LockedInputs,
    store: Store,
    timings: Timings,
) -> list[Path]:
    """The libraries, in the cache. They are keyed by content alone, so no stale object or file date can reach them."""
    steps = plan(sources, toolchain, architectures, torch_minimum, inputs.torch_headers_sha256)
    names = [CPU_LIBRARY, CUDA_LIBRARY] if architectures else [CPU_LIBRARY]

    def fill(entry: Path) -> None:
        with store.cache.scratch() as folder:
            with timings.phase("toolchain"):
                toolchain.provide(store, folder)
                headers = torch_headers(store, inputs.torch_version, inputs.torch_headers_sha256)
                (folder / TORCH_INCLUDE).symlink_to(headers)
                _check_architectures(toolchain, architectures, folder)
            for name, content in sources.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            with timings.phase("compile"):
                timings.compiled = run_plan(steps, toolchain, folder, store.cache.folder("ccache"))
            log.info("Compiled: %s", ", ".join(timings.compiled) or "nothing, as every object was in the cache")
            for name in names:
                _check_linked(folder / name)
                files.move(folder / name, entry / name)

    key = files.fingerprint(
        files.content_digest(sources), steps, toolchain.identity, toolchain.cuda_identity, inputs.torch_headers_sha256
    )
    entry = store.cache.entry("libraries", f"kernels-{key}", fill)
    return [entry / name for name in names]


def _check_linked(library: Path) -> None:
    """The linker must let torch's symbols stay undefined, so it lets ours through too. They would fail on a GPU."""
    with library.open("rb") as file:
        missing = sorted(symbol for symbol in Elf(file).undefined_symbols() if symbol.startswith(_OUR_SYMBOLS))
    if missing:
        raise ToolError(
            f"{library.name} uses {', '.join(missing)}, which no file in csrc/ defines. Add the definition."
        )


def _check_architectures(toolchain: Toolchain, architectures: Sequence[str], folder: Path) -> None:
    if not toolchain.nvcc:
        return
    codes = run([toolchain.nvcc, "--list-gpu-code"], cwd=folder).split()
    if unknown := [name for name in architectures if f"sm_{number(name)}" not in codes]:
        known = sorted(divmod(int(code[3:]), 10) for code in codes if code[3:].isdecimal())
        choices = " ".join(f"{major}.{minor}" for major, minor in known if (major, minor) >= OLDEST)
        raise UsageError(
            f"nvcc {toolchain.nvcc_version} cannot compile for {' '.join(unknown)}. Choose from: {choices}."
        )
