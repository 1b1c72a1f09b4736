"""How many compilers run at once. It starts from an estimate, which a file such as one of CUTLASS's can far exceed."""

import re

from build_tools.support.console import log
from build_tools.support.errors import ToolError

# nvcc takes this much over torch's stable headers, and this much over all of them.
MEMORY_PER_LIBRARY_JOB, MEMORY_PER_EXTENSION_JOB = 2 << 30, 4 << 30

# As gcc, clang, nvcc, a shell and ninja say it. An indented line only quotes the source.
_OUT_OF_MEMORY = re.compile(
    r"(?m)^(?! ).*(?:Killed signal terminated|(?:terminated with|died due to) signal 9\b|execute command: Killed"
    r"|(?:cc1\w*|ERROR|atastrophic error): out of memory|virtual memory exhausted)|^Killed$|^FAILED: \[code=137\]"
)


def ran_out_of_memory(output: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(output))


def fewer_jobs(jobs: int) -> int:
    """How many to go on with, after that many ran out of memory."""
    if jobs == 1:
        raise ToolError(
            "the compiler was killed even with one job at a time, most likely for want of memory. "
            "Close other programs, or build on a machine with more."
        )
    log.warning("The compiler was killed with %d jobs at a time, most likely for want of memory.", jobs)
    return jobs // 2
