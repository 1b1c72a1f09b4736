"""How many compilers run at once. It starts from an estimate, which a file such as one of CUTLASS's can far exceed."""

import logging
import re

from build_tools.support.errors import ToolError

# nvcc takes this much over torch's stable headers, and this much over all of them.
MEMORY_PER_LIBRARY_JOB, MEMORY_PER_EXTENSION_JOB = 2 << 30, 4 << 30

# As the compilers, the linker, a shell, Python and ninja say it. An indented line only quotes the source.
_OUT_OF_MEMORY = re.compile(
    r"(?m)^(?:[^\s:]+: out of memory|MemoryError|FAILED: \[code=137\]|(?! ).*(?:"
    r"\bKilled(?:$|  | signal terminated)|(?:terminated with|due to) signal 9\b|instance of 'std::bad_alloc"
    r"|(?:LLVM ERROR|atastrophic error): out of memory|(?:virtual|:) memory exhausted|: Memory allocation failure))"
)

log = logging.getLogger(__name__)


def ran_out_of_memory(output: str) -> bool:
    """`output` is that of a compiler which failed."""
    return bool(_OUT_OF_MEMORY.search(output))


def fewer_jobs(jobs: int, details: str = "") -> int:
    """How many to go on with, after that many ran out of memory."""
    if jobs == 1:
        raise ToolError(
            "the compiler was killed even with one job at a time, most likely for want of memory. "
            f"Close other programs, or build on a machine with more.{details}"
        )
    log.warning("The compiler was killed with %d jobs at a time, most likely for want of memory.", jobs)
    return jobs // 2
