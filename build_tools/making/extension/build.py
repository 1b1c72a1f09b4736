"""From what the user names to a finished wheel, and from a finished wheel to the same again."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import build_tools
from build_tools.descriptions.extension import Choices, Extension, Origin
from build_tools.descriptions.locks import LockedFile, Locks
from build_tools.descriptions.pins import read_pins
from build_tools.descriptions.target import Architecture
from build_tools.fetch.store import Store
from build_tools.making.extension import attempts, packages
from build_tools.making.extension.backend import check_settings, declared_requirements
from build_tools.making.extension.cmake import undeclared_cmake
from build_tools.making.extension.log_file import claimed_log
from build_tools.making.extension.patches import apply_patches
from build_tools.making.extension.repack import NOTES_FILE
from build_tools.making.extension.shim.files import SOURCE
from build_tools.making.extension.source import fetch_again, fetch_source
from build_tools.making.extension.variables import check_variables
from build_tools.making.extension.workspace import toolchain_for
from build_tools.making.wheel.build import deliver
from build_tools.making.wheel.inputs import require_pinned_writers
from build_tools.making.wheel.release import tool_release
from build_tools.support import machine
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, copy, fingerprint, read_text
from build_tools.support.scratch import scratch_folder


def build_extension(
    spec: str, torch: str, choices: Choices, requires: Sequence[str], out: Path, logs: Path | None = None
) -> Path:
    """The wheel, in `out` as is its log by default. Raises CurableError where further options cure a failure."""
    store = Store()
    check_tools()
    check_variables(choices.variables, bool(choices.architectures))
    with claimed_log(logs or out) as log_file, scratch_folder() as folder:
        origin = fetch_source(spec, store, folder / SOURCE)
        apply_patches(choices.patches, folder / SOURCE)
        chosen = packages.choose_torch(torch, choices.python, bool(choices.architectures), store)
        recipe, specs = plan(origin, chosen, choices, requires, store, folder / SOURCE)
        kept = cached_build(recipe, specs, folder / SOURCE, store, log_file)
        copy(kept, folder / kept.name)
        wheel, sha256 = deliver(folder / kept.name, out, store.cache)
    log.info("sha256: %s", sha256)
    return wheel


def check_tools() -> None:
    """What would otherwise show only after the downloads."""
    require_pinned_writers(read_pins(Locks.own().root))
    machine.requested_jobs()


def plan(
    origin: Origin, torch: list[LockedFile], choices: Choices, requires: Sequence[str], store: Store, source: Path
) -> tuple[Extension, list[str]]:
    """Choose all else for a patched source, with no large download. Also returns the build requirements."""
    specs = [*declared_requirements(project := source / origin.subdirectory), *requires]
    check_settings(project, choices.config_settings)
    specs += (added := undeclared_cmake(project, specs))
    cuda, compilers = choose_compilers(torch, choices)
    changes = packages.overridden_limits(specs, torch, choices)
    recipe = Extension(
        origin=origin,
        choices=choices,
        processor=machine.processor(),
        cuda=cuda,
        compilers=compilers,
        requirements=packages.choose_requirements(specs, torch, choices.python, store),
        python=packages.choose_python(choices.python, store),
        torch=torch,
        changes=[*changes, *(f"Built with {name}, which the project does not declare" for name in added)],
    )
    return recipe, specs


def choose_compilers(torch: Sequence[LockedFile], choices: Choices) -> tuple[str | None, dict[str, list[LockedFile]]]:
    """torch's CUDA major version, and the pinned compilers for it."""
    architectures = tuple(map(Architecture.parse, choices.architectures))
    cuda = packages.cuda_major_of(torch) if architectures else None
    if cuda == "12" and (unknown := [each for each in architectures if each.needs_cuda_13]):
        raise UsageError(
            f"torch {packages.printed_version(torch)} is built for CUDA 12, which does not know {unknown[0]}. "
            "Choose a CUDA 13 torch."
        )
    pinned = toolchain_for(cuda, architectures).packages
    return cuda, {name: files for name, files in pinned.items() if name != "ccache"}


def cached_build(recipe: Extension, specs: Sequence[str] | None, source: Path, store: Store, log_file: Path) -> Path:
    """The wheel, in the cache. Without `specs`, the backend can ask for no further requirements."""

    def fill(entry: Path) -> None:
        attempts.build(recipe, specs, source, store, entry, log_file)

    tools = Path(build_tools.__file__).parent
    ours = content_digest({str(path.relative_to(tools)): path.read_bytes() for path in tools.rglob("*.py")})
    key = fingerprint(asdict(recipe), specs is None, ours, tool_release())
    entry = store.cache.entry("libraries", f"extension-{key}", fill)
    log.info("%s", read_text(entry / NOTES_FILE))
    (wheel,) = entry.glob("*.whl")
    return wheel


def rebuild_extension(recipe: Extension, spec: str | None, out: Path, log_file: Path) -> Path:
    """Build from a recipe, with nothing that was compiled before."""
    require_pinned_writers(read_pins(Locks.own().root))
    shared = Cache.from_environment()
    with scratch_folder() as folder:
        store = Store(Cache(shared.root, folder / "outputs"))
        fetch_again(recipe.origin, spec, store, folder / SOURCE)
        apply_patches(recipe.choices.patches, folder / SOURCE)
        return attempts.build(recipe, None, folder / SOURCE, store, out, log_file)
