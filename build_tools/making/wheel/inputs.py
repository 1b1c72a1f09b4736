"""Everything that a build reads, gathered and checked before any work starts."""

from dataclasses import replace
from importlib import metadata

from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.locks import LockedFile
from build_tools.descriptions.pins import Pins
from build_tools.descriptions.project import Project
from build_tools.fetch.store import Store
from build_tools.fetch.torch_headers import cache_key, torch_headers
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.release import has_own_tools, tool_release
from build_tools.making.wheel.source import require_release
from build_tools.making.wheel.tree import read_tree
from build_tools.native.plan import Plan, wheel_folder
from build_tools.native.system import system_toolchain
from build_tools.native.toolchain import pinned_toolchain
from build_tools.support import machine
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint, matches
from build_tools.support.timing import Timings

# The libraries whose output ends up in the wheel.
_WRITERS = ("cyclonedx-python-lib", "packaging", "pyproject-metadata", "setuptools-scm", "zlib-ng")


class BuildInputs:
    def __init__(self, project: Project, options: BuildOptions, host: str | None = None) -> None:
        """`host` is the processor that the compilers run on, where a build on another machine is meant."""
        self.project, self.options, self.timings = project, options, Timings()
        with self.timings.phase("inputs"):
            machine.requested_jobs()  # A bad value would otherwise show only after the downloads.
            self.tree = read_tree(project)
            require_no_drift(project.pins)
            if options.release:
                require_release(self.tree.source)
            self.locked = project.locks.inputs().on(options.processor)
            self.plan, self.store = self._plan(host or machine.processor()), Store(offline=options.offline)
            needs = {file.sha256: file.filename for file in self.downloads}
            needs[cache_key(self.plan.torch.headers_sha256)] = f"the headers of torch {self.plan.torch.version}"
            self.store.require_online(name for key, name in needs.items() if not self.store.cache.has("downloads", key))

    @property
    def tool(self) -> str:
        """The release of pinion-build. One that lies in the project itself has the project's version."""
        return self.tree.source.version if has_own_tools(self.project.root) else tool_release()

    @property
    def native(self) -> dict[str, str]:
        """A hash of each thing that the wheel's libraries are made from."""
        nccl = {"NCCL": fingerprint(self.options.nccl, self.locked.nccl)} if self.options.nccl != "none" else {}
        return self.plan.inputs | nccl

    @property
    def fingerprint(self) -> str:
        """With the pinned toolchain, equal for two builds only if they give the same wheel from the same objects."""
        source, is_shared = replace(self.tree.source, caveats=()), bool(self.plan.remote_storage)
        executables = [name for name, file in self.tree.files.items() if file.executable]
        return fingerprint(self.tree.digest, executables, source, self.tool, self.native, is_shared)

    @property
    def downloads(self) -> list[LockedFile]:
        files = [file for files in self.plan.toolchain.packages.values() for file in files]
        return list(dict.fromkeys([*files, *([self.locked.nccl] if self.options.nccl != "none" else [])]))

    def fill_cache(self) -> None:
        """Download all that this build needs. The cache's downloads/ folder is then enough to build offline."""
        for file in self.downloads:
            self.store.fetch(file)
        torch_headers(self.store, self.plan.torch.version, self.plan.torch.headers_sha256)

    def _plan(self, host: str) -> Plan:
        project, options, locked = self.project, self.options, self.locked
        if options.toolchain == "pinned":
            require_pinned_writers(project.pins)
            toolchain = pinned_toolchain(locked, host, options.processor, options.cuda, options.architectures)
        else:
            toolchain = system_toolchain(locked, options.cuda, options.architectures)
        files = self.tree.contents(lambda name: matches(name, project.native_folders))
        plan = Plan(project, files, toolchain, locked.torch, options.debug, options.remote_storage)
        if not plan.libraries:
            raise UsageError(f"with no GPU architecture {project.name} has nothing to compile. Set --cuda-archs.")
        wheels = {wheel_folder(group): locked.wheels(group) for library in plan.libraries for group in library.wheels}
        return replace(plan, toolchain=toolchain.with_packages(wheels))


def require_pinned_writers(pins: Pins) -> None:
    pins = pins.tool or pins
    for name in _WRITERS:
        if (installed := metadata.version(name)) != pins[name]:
            raise ToolError(
                f"{name} {installed} is installed, and a reproducible build needs the pinned {pins[name]}. "
                "Give the build tools an environment of their own, and leave pip's build isolation on."
            )
