"""From what the user names to a finished wheel, and from a finished wheel to the same again."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import NormalizedName, canonicalize_name

import build_tools
from build_tools.descriptions.extension import Choices, Extension
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.descriptions.target import Architecture
from build_tools.fetch.store import Store
from build_tools.making.extension import packages
from build_tools.making.extension.backend import Backend, declared_requirements
from build_tools.making.extension.repack import NOTES_FILE, repack
from build_tools.making.extension.source import fetch_again, fetch_source
from build_tools.making.extension.workspace import SOURCE, prepare, toolchain_for
from build_tools.making.wheel.build import deliver
from build_tools.making.wheel.inputs import require_pinned_writers
from build_tools.making.wheel.release import tool_release
from build_tools.support import machine
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, copy, fingerprint, read_text, write_text

log = logging.getLogger(__name__)

LOG_FILE = "build_extension.log"


class _UnmetError(Exception):
    """The backend names more requirements, which it can only do once it runs."""


def build_extension(spec: str, torch: str, choices: Choices, requires: Sequence[str], out: Path) -> Path:
    store = Store()
    require_pinned_writers(read_pins(Locks.own().root))
    machine.requested_jobs()  # A bad value would otherwise show only after the downloads.
    with scratch_folder() as folder:
        recipe, specs = plan(spec, torch, choices, requires, store, folder / SOURCE)

        def fill(entry: Path) -> None:
            try:
                _build(recipe, folder / SOURCE, store, entry, out / LOG_FILE)
            except _UnmetError as unmet:
                more = packages.choose_requirements([*specs, *unmet.args], recipe.torch, choices.python, store)
                _build(replace(recipe, requirements=more), folder / SOURCE, store, entry, out / LOG_FILE, ask=False)

        tools = Path(build_tools.__file__).parent
        ours = content_digest({str(path.relative_to(tools)): path.read_bytes() for path in tools.rglob("*.py")})
        entry = store.cache.entry("libraries", f"extension-{fingerprint(asdict(recipe), ours, tool_release())}", fill)
        log.info("%s", read_text(entry / NOTES_FILE))
        (kept,) = entry.glob("*.whl")
        copy(kept, folder / kept.name)
        out.mkdir(parents=True, exist_ok=True)
        wheel, sha256 = deliver(folder / kept.name, out, store.cache)
    log.info("sha256: %s", sha256)
    return wheel


def plan(
    spec: str, torch: str, choices: Choices, requires: Sequence[str], store: Store, source: Path
) -> tuple[Extension, list[str]]:
    """Fetch the source and choose all else, with no large download. Also returns the build requirements."""
    origin = fetch_source(spec, store, source)
    specs = [*declared_requirements(source / origin.subdirectory), *requires]
    architectures = tuple(map(Architecture.parse, choices.architectures))
    chosen = packages.choose_torch(torch, choices.python, bool(architectures), store)
    cuda = packages.cuda_major_of(chosen) if architectures else None
    if cuda == "12" and (unknown := [each for each in architectures if each.needs_cuda_13]):
        raise UsageError(
            f"torch {torch} is built for CUDA 12, which does not know {unknown[0]}. Choose a CUDA 13 torch."
        )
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
        return _build(recipe, folder / SOURCE, store, out, log_file, ask=False)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Not in the cache, whose path may hold a space. Many a build cannot cope with one."""
    with tempfile.TemporaryDirectory(prefix="pinion-") as folder:
        yield Path(folder).resolve()


def _build(recipe: Extension, source: Path, store: Store, out: Path, log_file: Path, ask: bool = True) -> Path:
    with scratch_folder() as root:
        shutil.copytree(source, root / SOURCE, symlinks=True)
        workspace = prepare(recipe, store, root)
        write_text(log_file, "")
        log.info("Building against torch %s, with the log in %s", recipe.torch_version, log_file)
        backend = Backend(workspace, recipe.choices.config_settings, log_file)
        # It is asked in every build, since that may leave files which the build then reads.
        wanted = backend.further_requirements()
        have = {canonicalize_name(file.name): file.version for file in (*recipe.torch, *recipe.requirements)}
        if ask and not all(_is_met(Requirement(each), have) for each in wanted):
            raise _UnmetError(*wanted)
        return repack(backend.build(), recipe, workspace, backend.compilations(), out)


def _is_met(requirement: Requirement, have: dict[NormalizedName, str]) -> bool:
    version = have.get(canonicalize_name(requirement.name))
    return version is not None and not requirement.extras and requirement.specifier.contains(version, prereleases=True)
