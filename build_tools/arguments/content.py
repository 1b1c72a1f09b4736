"""The options that say what goes into a build."""

from dataclasses import asdict, dataclass
from typing import Any

from build_tools.arguments.checkout import checkout
from build_tools.arguments.parser import flag, option
from build_tools.descriptions.target import CUDA_MAJORS, NCCL_MODES, PROCESSORS
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.errors import UsageError


@dataclass(frozen=True)
class Content:
    """For this machine's processor."""

    nccl: str | None = option(
        None, "the NCCL to bundle (default: ENGINE_NCCL, or the project's choice, or none)", choices=NCCL_MODES
    )
    cuda_archs: str | None = option(
        "LIST", 'GPU architectures such as "8.0 9.0", or none (default: TORCH_CUDA_ARCH_LIST, or the project\'s)'
    )
    cuda: str | None = option(
        None, "the toolkit (default: ENGINE_CUDA, or 12 if it knows the architectures)", choices=CUDA_MAJORS
    )
    debug: bool = flag("keep all symbols, and add CUDA's line information")

    def options(self, **others: Any) -> BuildOptions:
        return BuildOptions.resolve(checkout(), self.nccl, self.cuda_archs, cuda=self.cuda, debug=self.debug, **others)

    def refuse(self, reason: str) -> None:
        """Where none of them would have an effect."""
        given = [f"--{name.replace('_', '-')}" for name, value in asdict(self).items() if value not in (None, False)]
        if given:
            raise UsageError(f"{reason}. Leave out {' and '.join(given)}.")


@dataclass(frozen=True)
class CrossContent(Content):
    arch: str | None = option(None, "the processor (default: ENGINE_ARCH, or this machine's)", choices=PROCESSORS)

    def options(self, **others: Any) -> BuildOptions:
        return super().options(processor=self.arch, **others)
