"""The gate: a new wheel is compared with the project and audited, before anyone is handed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from build_tools.audit.report import Finding, megabytes
from build_tools.making.wheel.assemble import assemble_wheel
from build_tools.making.wheel.expectation import Expectation
from build_tools.making.wheel.inputs import BuildInputs
from build_tools.support.console import log
from build_tools.support.errors import ToolError

_CURES = {
    "[size]": "Build for fewer --cuda-archs, or raise size-limit in [tool.pinion].",
    "libgomp": "Use torch::stable::parallel_for, which runs on torch's threads, in place of OpenMP.",
    "holds none in": "A library with cuda = true needs a kernel in a .cu file. Add one, or remove that key.",
}


@contextmanager
def gated_wheel(inputs: BuildInputs, *, container: bool = False, audited: bool = True) -> Iterator[Path]:
    """Build the wheel in a scratch folder. Raises ToolError if it does not pass."""
    expectation = Expectation(inputs)
    with inputs.store.cache.scratch() as scratch:
        if container:
            from build_tools.making.wheel.container import build_in_container  # pip's build lacks its libraries.

            with inputs.timings.phase("container"):
                wheel = build_in_container(inputs, scratch)
        else:
            wheel = assemble_wheel(inputs, scratch)
        with inputs.timings.phase("audit"):
            expectation.require(wheel)
            if audited:
                _audit(wheel, inputs)
            else:
                log.info("The wheel matches the project. It is not audited, since auditwheel is not installed.")
        yield wheel


def _audit(wheel: Path, inputs: BuildInputs) -> None:
    """Any finding fails. The machine's own compiler may link what it likes, so its wheel fails only on errors."""
    from build_tools.audit.check import check_wheel

    log.info("Auditing %s", wheel.name)
    cache = inputs.store.cache
    private = [inputs.project.root, cache.root, cache.outputs]
    report = check_wheel(wheel, private_paths=private, memo=cache.memo)
    findings = [each for each in report.findings if not _is_expected(each, inputs)]
    if failures := [each for each in findings if inputs.plan.toolchain.is_pinned or each.severity == "error"]:
        details = "".join(f"\n  {each}" for each in failures)
        cures = " ".join(cure for sign, cure in _CURES.items() if sign in details)
        raise ToolError(f"{wheel.name} failed its audit:{details}\n{cures or 'Fix what is named, and build again.'}")
    for finding in findings:
        log.warning("%s", finding)
    log.info("Audit passed: %s of %s, %s.", megabytes(report.size), megabytes(report.size_limit), report.real_tag)


def _is_expected(finding: Finding, inputs: BuildInputs) -> bool:
    if finding.check == "libraries":
        declared = [name for library in inputs.plan.libraries for name in library.shared_links]
        return finding.message.partition(" ")[0] in declared
    # NVIDIA's libraries and the static runtimes name their makers' folders. Naming ours is an error.
    return (finding.severity, finding.check) == ("warning", "build-path")
