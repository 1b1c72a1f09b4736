"""What to build: the command line first, then the variables, then the defaults."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Record
from build_tools.descriptions.target import (
    CUDA_MAJORS,
    NCCL_MODES,
    PROCESSORS,
    Architecture,
    format_architectures,
    parse_architectures,
)
from build_tools.native.plan import REMOTE_CACHE
from build_tools.native.system import find_nvcc
from build_tools.support import buildkite, machine
from build_tools.support.console import log
from build_tools.support.errors import UsageError

TOOLCHAINS = ("pinned", "system")

_SWITCH = ("0", "1")
_STORAGE = re.compile(r"(?P<url>(?:http|redis|file)://[^\s|]+)(?P<read_only> +read-only)?")


@dataclass(frozen=True)
class BuildOptions:
    toolchain: str
    nccl: str
    architectures: tuple[Architecture, ...]
    processor: str = field(default_factory=machine.processor)
    cuda: str | None = None  # a major version; left out, the toolchain chooses
    debug: bool = False
    offline: bool = False
    release: bool = False
    remote_storage: str | None = field(default=None, repr=False)  # ccache's

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise UsageError(f"these wheels are built on Linux only, and this is {sys.platform}. Use a container.")
        if self.nccl != "none" and self.processor not in PROCESSORS:
            raise UsageError(f"NVIDIA has no NCCL for {self.processor}. Build with --nccl none, or ENGINE_NCCL=none.")
        if self.nccl == "pruned" and not self.architectures:
            raise UsageError("NCCL is pruned to the wheel's architectures, and it has none. Use --nccl none or full.")
        if self.cuda and not self.architectures:
            raise UsageError("a wheel with no GPU architecture uses no CUDA. Leave out --cuda.")
        if self.toolchain != "pinned" and self.processor != machine.processor():
            raise UsageError("only the pinned toolchain builds for another processor. Unset ENGINE_TOOLCHAIN.")
        if self.release and self.toolchain != "pinned":
            raise UsageError("a release must be reproducible, and needs the pinned toolchain. Unset ENGINE_TOOLCHAIN.")
        if self.release and self.debug:
            raise UsageError("a release is no debug build. Leave out --debug; --symbols gives a release's symbols.")

    def variables(self) -> dict[str, str]:
        """What makes a PEP 517 build choose the same content."""
        return {
            "ENGINE_TOOLCHAIN": self.toolchain,
            "ENGINE_NCCL": self.nccl,
            "ENGINE_ARCH": self.processor if self.processor in PROCESSORS else "",
            "ENGINE_CUDA": self.cuda or "",
            "ENGINE_DEBUG_BUILD": str(int(self.debug)),
            "TORCH_CUDA_ARCH_LIST": format_architectures(self.architectures),
            REMOTE_CACHE: self.remote_storage or "",
        }

    @classmethod
    def resolve(
        cls,
        project: Project,
        nccl: str | None = None,
        architectures: str | None = None,
        *,
        processor: str | None = None,
        cuda: str | None = None,
        debug: bool = False,
        offline: bool = False,
        release: bool = False,
        defaults: "BuildOptions | None" = None,
    ) -> "BuildOptions":
        """Without `defaults`, those of the wheel that ships, which depend on nothing here but the processor."""
        settings = project.pins.settings
        is_for_gpus = settings.nccl or any(library.cuda for library in project.libraries)
        defaults = defaults or cls("pinned", settings.nccl or "none", parse_architectures(settings.cuda_architectures))
        nccl = nccl or _choice("ENGINE_NCCL", NCCL_MODES) or defaults.nccl
        if nccl != "none" and not settings.nccl:
            raise UsageError(
                f"{project.name} bundles no NCCL. Leave out --nccl and ENGINE_NCCL, or ask for it in [tool.pinion] "
                'with nccl = "full".'
            )
        if architectures and parse_architectures(architectures) and not is_for_gpus:
            raise UsageError(f"{project.name} has no library with cuda = true. Add that, or leave out --cuda-archs.")
        if architectures is None:
            architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or format_architectures(defaults.architectures)
        parsed = parse_architectures(architectures, oldest=settings.oldest_cuda_architecture)
        parsed = parsed if is_for_gpus else ()
        offline = offline or _choice("ENGINE_OFFLINE", _SWITCH) == "1"
        return cls(
            toolchain=_choice("ENGINE_TOOLCHAIN", TOOLCHAINS) or defaults.toolchain,
            nccl=nccl,
            architectures=parsed,
            processor=processor or _choice("ENGINE_ARCH", PROCESSORS) or defaults.processor,
            cuda=cuda or (_choice("ENGINE_CUDA", CUDA_MAJORS) or defaults.cuda if parsed else None),
            debug=debug or (_choice("ENGINE_DEBUG_BUILD", _SWITCH) or str(int(defaults.debug))) == "1",
            offline=offline,
            release=release,
            remote_storage=None if offline or release else _remote_storage(),
        )

    @classmethod
    def for_pip(cls, project: Project, *, editable: bool = False) -> "BuildOptions":
        """Those of `build_wheel` or `develop`, or with this machine's own compiler no more than the machine needs."""
        usual = project.pins.settings.pip_toolchain
        if (_choice("ENGINE_TOOLCHAIN", TOOLCHAINS) or usual) == "pinned":
            defaults = cls.for_this_machine(project) if editable and usual == "pinned" else None
        else:
            is_open = not os.environ.get("TORCH_CUDA_ARCH_LIST")
            defaults = cls("system", "none", local_architectures(project) if is_open and find_nvcc() else ())
        return cls.resolve(project, defaults=defaults)

    @classmethod
    def for_this_machine(cls, project: Project) -> "BuildOptions":
        """No more than the tests here can run."""
        if architectures := local_architectures(project):
            return cls("pinned", project.pins.settings.nccl or "none", architectures)
        # Where no library stands apart from CUDA, the C++ files may call into the CUDA ones.
        needs_nvcc = all(library.cuda for library in project.libraries)
        return cls("pinned", "none", parse_architectures(project.pins.cuda_architectures)[:1] if needs_nvcc else ())

    @classmethod
    def of_record(cls, record: Record) -> "BuildOptions":
        """Those with which the pinned toolchain builds that wheel."""
        target, cuda = record.target, record.target.cuda and record.target.cuda.partition(".")[0]
        return cls("pinned", record.nccl_mode, target.architectures, target.processor, cuda, record.debug)


def local_architectures(project: Project) -> tuple[Architecture, ...]:
    """Those of the GPUs here that the kernels support."""
    found = sorted(map(Architecture.parse, machine.gpu_architectures()))
    oldest = Architecture.parse(project.pins.settings.oldest_cuda_architecture)
    for architecture in (each for each in found if each < oldest):
        log.warning("No kernels are built for this machine's GPU of architecture %s, which is too old.", architecture)
    return tuple(each for each in found if each >= oldest)


def _remote_storage() -> str | None:
    """The user's setting, as ccache takes it. A pull request's build only reads."""
    if not (value := os.environ.get(REMOTE_CACHE, "").strip()):
        return None
    if not (match := _STORAGE.fullmatch(value)):  # The value may hold a password, so it is not shown.
        raise UsageError(
            f'{REMOTE_CACHE} must be one http://, redis:// or file:// address, and then " read-only" or nothing. '
            "ccache speaks no TLS, so for https:// name a local proxy."
        )
    return f"{match['url']} read-only" if match["read_only"] or buildkite.is_pull_request() else match["url"]


def _choice(variable: str, choices: Sequence[str]) -> str | None:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise UsageError(f"{variable} is {os.environ[variable]!r}. Set it to {' or '.join(choices)}, or unset it.")
    return value or None
