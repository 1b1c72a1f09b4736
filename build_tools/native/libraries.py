"""The one compile path: from a plan to its shared libraries, through the cache."""

import logging
import os
from pathlib import Path

from build_tools.descriptions.locks import LockedInputs
from build_tools.descriptions.target import OLDEST, Architecture, format_architectures
from build_tools.fetch.store import Store
from build_tools.fetch.torch_headers import torch_headers
from build_tools.native import torch_stubs
from build_tools.native.plan import FORWARDERS_SOURCE, SYMBOLS_SUFFIX, TORCH_INCLUDE, TORCH_STUB_SOURCE, Plan
from build_tools.native.remote_cache import key_suffix
from build_tools.native.runner import run_plan
from build_tools.native.system import note_outside_files, outside_files_changed
from build_tools.native.toolchain import Toolchain
from build_tools.native.torch_stubs import cuda_forwarders, stand_in
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, fingerprint, move, read_text, walk
from build_tools.support.process import run
from build_tools.support.timing import Timings

_FEW_FILES = 5  # as after an edit, when their names say what it touched


def plan_inputs(plan: Plan) -> dict[str, str]:
    """A hash of each thing that the libraries are made from, under a name that tells a user what it is."""
    toolchain = plan.toolchain
    packages = {name: files for name, files in toolchain.packages.items() if name != "ccache"}
    stubs = read_text(Path(torch_stubs.__file__))
    return {
        **{name: content_digest({"": content}) for name, content in plan.files.items()},
        "the compilers' commands": fingerprint(sorted(step.command for step in plan.steps), stubs),
        "the compilers and NVIDIA's wheels": fingerprint(toolchain.identity, toolchain.nvcc, packages),
        "torch's headers": plan.torch_headers_sha256,
    }


def compile_libraries(plan: Plan, locked: LockedInputs, store: Store, timings: Timings) -> list[Path]:
    """The libraries, in the cache, each beside its symbols. No stale object or file date can reach them."""
    toolchain, names = plan.toolchain, [library.file for library in plan.libraries]

    def fill(entry: Path) -> None:
        with store.cache.scratch() as folder:
            with timings.phase("toolchain"):
                toolchain.provide(store, folder)
                check_architectures(toolchain, folder, plan.oldest_architecture)
                _write_sources(plan, torch_headers(store, locked.torch.version, locked.torch.headers_sha256), folder)
            with timings.phase("compile"):
                timings.compiled = run_plan(plan, folder, store.cache.folder("ccache"))
            level = logging.INFO if len(timings.compiled) <= _FEW_FILES else logging.DEBUG
            log.log(level, "Compiled: %s", ", ".join(timings.compiled) or "nothing, as every object was in the cache")
            for name in (*names, *(name + SYMBOLS_SUFFIX for name in names)):
                move(folder / name, entry / name)
            if not toolchain.is_pinned:
                note_outside_files(folder, entry)

    key = f"kernels-{fingerprint(plan_inputs(plan))}{key_suffix(toolchain)}"
    entry = store.cache.entry("libraries", key, fill, lambda it: toolchain.is_pinned or not outside_files_changed(it))
    return [entry / name for name in names]


def _write_sources(plan: Plan, include: Path, folder: Path) -> None:
    headers = {f"{TORCH_INCLUDE}/{file.relative_to(include)}": file.read_bytes() for file in walk(include)}
    texts = headers.values()
    stubs = {TORCH_STUB_SOURCE: stand_in(texts), FORWARDERS_SOURCE: cuda_forwarders(texts)}
    for name, content in {**plan.files, **headers, **stubs}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        os.utime(folder / name, (0, 0))  # CUDA's line information holds the date of each file.


def check_architectures(toolchain: Toolchain, folder: Path, oldest: str = OLDEST) -> None:
    if not (nvcc := toolchain.nvcc):
        return
    known = set(map(Architecture.parse, run([nvcc.program, "--list-gpu-code"], cwd=folder).split()))
    if unknown := tuple(each for each in toolchain.architectures if each.plain not in known):
        choices = format_architectures(tuple(sorted(each for each in known if each >= Architecture.parse(oldest))))
        raise UsageError(
            f"nvcc {nvcc.version} cannot compile for {format_architectures(unknown)}. Choose from: {choices}."
        )
