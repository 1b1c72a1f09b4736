"""`bench --against`: the checkout's wheel and that of another commit, each installed on its own locks, in turn."""

import json
import os
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE, Popen

from build_tools.automation.bisecting import OwnClone
from build_tools.automation.installed import installed
from build_tools.automation.slowdown import MOST_BLOCKS, Ratio, compare
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.project import Project
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.shipping.history import commit_of, private_clone, repository_of
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.errors import ToolError
from build_tools.support.files import copy, to_json, write_text
from build_tools.support.isolation import print_table
from build_tools.support.isolation.report import log_tail

FORMAT_VERSION = 1
# One thread, since several spin while they wait for one that has lost its core.
_VARIABLES = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}

Completions = list[list[tuple[int, float]]]
"""Of each prompt, the tokens with their log-probabilities."""


@dataclass(frozen=True)
class Change:
    total: int
    with_other_tokens: int
    largest_gap: float
    """Between log-probabilities, as far as the tokens are the same."""

    @classmethod
    def between(cls, old: Completions, new: Completions) -> "Change":
        gaps, parted = [0.0], 0
        for first, second in zip(old, new, strict=True):
            for (token, logprob), (other, other_logprob) in zip(first, second, strict=True):
                if token != other:
                    parted += 1
                    break
                gaps.append(abs(logprob - other_logprob))
        return cls(len(new), parted, max(gaps))

    def __str__(self) -> str:
        if self.with_other_tokens:
            return f"tokens changed in {self.with_other_tokens} of {self.total}"
        moved = f"log-probabilities moved by up to {self.largest_gap:.1e}" if self.largest_gap else "nor any bit"
        return f"no token changed, {moved}"


def bench_against(project: Project, options: BuildOptions, revision: str, reports: Path) -> None:
    """Print whether any token changed and each workload's ratio, and raise unless all are known to be no slower."""
    commit = commit_of(repository_of(project.root), revision)
    script = project.root / "benchmarks" / "worker.py"
    reports.mkdir(parents=True, exist_ok=True)
    cache = Cache.from_environment()
    with cache.scratch() as scratch, private_clone(project.root, OwnClone) as clone, ExitStack() as stack:
        log.info("Building %s", commit[:10])
        clone.switch(commit)
        old, new = clone.build_wheel(options.variables()), build_wheel(start_build(project, options), scratch / "dist")
        before = _Worker(script, old, Locks(clone.tree), reports / "against-old.log", stack)
        after = _Worker(script, new, project.locks, reports / "against-new.log", stack)
        earlier = before.completions()
        changes = {name: Change.between(earlier[name], each) for name, each in after.completions().items()}
        ratios = compare(before, after)
    figures = {name: asdict(ratio) | {"verdict": ratio.verdict} for name, ratio in ratios.items()}
    document = {"format_version": FORMAT_VERSION, "against": commit, "wheel": new.name, "workloads": figures}
    document["completions"] = {name: asdict(change) for name, change in changes.items()}
    write_text(reports / "against.json", to_json(document))
    print_table(("Completions", f"Against {commit[:10]}"), [(name, str(change)) for name, change in changes.items()])
    judge(ratios, commit[:10])


def judge(ratios: dict[str, Ratio], commit: str) -> None:
    rows = [
        (name, f"{each.value - 1:+.1%}", f"{each.low - 1:+.1%} to {each.high - 1:+.1%}", str(each.blocks), each.verdict)
        for name, each in ratios.items()
    ]
    print_table(("Workload", f"Time against {commit}", "Within noise", "Blocks", "Verdict"), rows)
    if slower := [name for name, ratio in ratios.items() if ratio.verdict == "slower"]:
        raise ToolError(f"slower than {commit}, beyond the noise: {', '.join(slower)}. Profile what has changed since.")
    if noisy := [name for name, ratio in ratios.items() if ratio.verdict == "too noisy"]:
        raise ToolError(
            f"after {MOST_BLOCKS} blocks the noise still hides the answer for {', '.join(noisy)}. "
            "Run this again on a quieter machine."
        )


class _Worker:
    """benchmarks/worker.py on one wheel. It lives as long as `stack`."""

    def __init__(self, script: Path, wheel: Path, locks: Locks, log_file: Path, stack: ExitStack) -> None:
        environment = stack.enter_context(installed(locks, wheel, "runtime"))
        folder, self._log = environment.path.parent, log_file
        copy(script, folder / script.name)  # Away from its neighbours, whose names would hide installed packages.
        variables = environment.variables() | _VARIABLES | {"TMPDIR": str(folder)}
        with log_file.open("wb") as errors:
            command = [environment.python, folder / script.name]
            self._process = Popen(command, env=variables, stdin=PIPE, stdout=PIPE, stderr=errors, bufsize=0)
        stack.callback(stack.enter_context(self._process).kill)
        # Cores differ in speed and in their neighbours, so both sides take turns on the same one.
        os.sched_setaffinity(self._process.pid, {max(os.sched_getaffinity(0))})

    def load(self) -> list[str]:
        return self._ask("load").split()

    def completions(self) -> dict[str, Completions]:
        made: dict[str, Completions] = json.loads(self._ask("completions"))
        return made

    def seconds(self, workload: str) -> float:
        return float(self._ask(workload))

    def _ask(self, request: str) -> str:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{request}\n".encode())
        if not (reply := self._process.stdout.readline()):
            said = "\n".join(log_tail(self._log).splitlines()[-5:])
            raise ToolError(f"a benchmark ended with status {self._process.wait()}:\n{said}\nIts log is {self._log}.")
        return str(reply.decode())
