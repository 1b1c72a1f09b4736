"""The work of others inside a wheel, and its licences. The metadata and the SBOM are both made from this."""

from dataclasses import dataclass
from pathlib import Path

from build_tools.descriptions.record import Record
from build_tools.support.files import read_text

_TEXTS = Path(__file__).with_name("licence_texts")


@dataclass(frozen=True)
class Work:
    licences: tuple[str, ...]  # SPDX expressions, all of which apply
    file: str  # in the wheel's licenses/ folder

    @property
    def expression(self) -> str:
        return " AND ".join(self.licences)

    def text(self) -> bytes:
        return read_text(_TEXTS / self.file).encode()


NCCL = Work(("BSD-3-Clause",), "NCCL-LICENSE.txt")  # whose text changes by release, and so comes from NVIDIA's wheel
CUDA_RUNTIME = Work(("LicenseRef-NVIDIA-Proprietary",), "CUDA-EULA.txt")
CCCL = Work(("Apache-2.0", "Apache-2.0 WITH LLVM-exception", "BSD-3-Clause"), "CCCL-LICENSE.txt")
TORCH = Work(("BSD-3-Clause",), "PyTorch-LICENSE.txt")
LIBSTDCXX = Work(("GPL-3.0-or-later WITH GCC-exception-3.1",), "libstdc++-LICENSE.txt")


def works_in(record: Record) -> list[Work]:
    # libstdc++ is linked in only by the pinned toolchain, but its templates are in every library.
    cuda = [CUDA_RUNTIME, CCCL] if record.target.architectures else []
    return [TORCH, LIBSTDCXX, *cuda, *([NCCL] if record.nccl else [])]


def whole_expression(own: str, record: Record) -> str:
    """The project's own licence, and that of every work in the wheel."""
    others = sorted({licence for work in works_in(record) for licence in work.licences} - {own})
    return " AND ".join([f"({own})" if " OR " in own else own, *others])
