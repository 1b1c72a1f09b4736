"""From what the user names to a finished wheel, and from a finished wheel to the same again."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import build_tools
from build_tools.descriptions.extension import Choices, Extension
from build_tools.descriptions.locks import Locks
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
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, copy, fingerprint, read_text
from build_tools.support.scratch import scratch_folder

log = logging.getLogger(__name__)


def build_extension(spec: str, torch: str, choices: Choices, requires: Sequence[str], out: Path) -> Path:
    """The wheel, in `out`. Raises CurableError where further options are known to cure a failure."""
    store = Store()
    require_pinned_writers(read_pins(Locks.own().root))
    machine.requested_jobs()  # A bad value would otherwise show only after the downloads.
    check_variables(choices.variables, bool(choices.architectures))
    with claimed_log(out) as log_file, scratch_folder() as folder:
        recipe, specs = plan(spec, torch, choices, requires, store, folder / SOURCE)

        def fill(entry: Path) -> None:
            attempts.build(recipe, specs, folder / SOURCE, store, entry, log_file)

        tools = Path(build_tools.__file__).parent
        ours = content_digest({str(path.relative_to(tools)): path.read_bytes() for path in tools.rglob("*.py")})
        entry = store.cache.entry("libraries", f"extension-{fingerprint(asdict(recipe), ours, tool_release())}", fill)
        log.info("%s", read_text(entry / NOTES_FILE))
        (kept,) = entry.glob("*.whl")
        copy(kept, folder / kept.name)
        wheel, sha256 = deliver(folder / kept.name, out, store.cache)
    log.info("sha256: %s", sha256)
    return wheel


def plan(
    spec: str, torch: str, choices: Choices, requires: Sequence[str], store: Store, source: Path
) -> tuple[Extension, list[str]]:
    """Fetch the source and choose all else, with no large download. Also returns the build requirements."""
    origin = fetch_source(spec, store, source)
    apply_patches(choices.patches, source)
    specs = [*declared_requirements(project := source / origin.subdirectory), *requires]
    check_settings(project, choices.config_settings)
    specs += (added := undeclared_cmake(project, specs))
    architectures = tuple(map(Architecture.parse, choices.architectures))
    chosen = packages.choose_torch(torch, choices.python, bool(architectures), store)
    cuda = packages.cuda_major_of(chosen) if architectures else None
    if cuda == "12" and (unknown := [each for each in architectures if each.needs_cuda_13]):
        raise UsageError(
            f"torch {torch} is built for CUDA 12, which does not know {unknown[0]}. Choose a CUDA 13 torch."
        )
    changes = packages.overridden_limits(specs, chosen, choices)
    recipe = Extension(
        origin=origin,
        choices=choices,
        processor=machine.processor(),
        cuda=cuda,
        compilers={
            name: files for name, files in toolchain_for(cuda, architectures).packages.items() if name != "ccache"
        },
        requirements=packages.choose_requirements(specs, chosen, choices.python, store),
        python=packages.choose_python(choices.python, store),
        torch=chosen,
        changes=[*changes, *(f"Built with {name}, which the project does not declare" for name in added)],
    )
    return recipe, specs


def rebuild_extension(recipe: Extension, spec: str | None, out: Path, log_file: Path) -> Path:
    """Build from a recipe, with nothing that was compiled before."""
    if recipe.processor != machine.processor():
        raise UsageError(f"the wheel was built on {recipe.processor}. Reproduce it on such a machine.")
    require_pinned_writers(read_pins(Locks.own().root))
    shared = Cache.from_environment()
    with scratch_folder() as folder:
        store = Store(Cache(shared.root, folder / "outputs"))
        fetch_again(recipe.origin, spec, store, folder / SOURCE)
        apply_patches(recipe.choices.patches, folder / SOURCE)
        return attempts.build(recipe, None, folder / SOURCE, store, out, log_file)
