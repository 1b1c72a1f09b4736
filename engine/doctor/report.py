"""The build record beside what this machine has."""

from dataclasses import dataclass, field
from typing import Any

from engine.config import ATTENTION_BACKENDS
from engine.errors import EngineError
from engine.installation import build_record, machine
from engine.installation.build_record import Capability


@dataclass
class Report:
    format_version: int = 1
    build: dict[str, Any] | None = None
    torch: dict[str, Any] | None = None
    driver_cuda: str | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    cpu_isa: str | None = None
    nccl: list[dict[str, Any]] = field(default_factory=list)
    attention_backends: list[dict[str, Any]] = field(default_factory=list)
    graph_memory_mib: int | None = None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cuda_launch: str | None = None


def examine() -> Report:
    report = Report()
    try:
        record = build_record.read()
    except EngineError as error:
        report.problems.append(str(error))
        return report
    report.build = record.raw
    driver = machine.find_driver()
    gpus = driver.gpus if driver else ()
    report.driver_cuda = driver.release if driver else None
    if driver:
        report.gpus = [
            {"name": gpu.name, "architecture": gpu.architecture, "has_code": machine.has_code(record, driver, gpu)}
            for gpu in gpus
        ]
    if problem := machine.wheel_problem(record):
        report.problems.append(problem)
        return report
    try:
        import torch
    except (ImportError, OSError) as error:
        report.problems.append(f"torch does not import: {error}. Reinstall it.")
        return report
    report.torch = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    report.warnings += filter(None, [machine.missing_gpu(driver, torch.version.cuda)])
    if driver and driver.has_hardware:
        report.problems += machine.cuda_problems(record, driver, torch.version.cuda)
        try:
            report.cuda_launch = machine.launch_route(driver)
        except EngineError as error:
            report.problems.append(str(error))
    _examine_backends(report, "cuda" if gpus and not report.problems else "cpu")
    _examine_nccl(report, gpus[0].capability if gpus else None)
    return report


def _examine_backends(report: Report, device: str) -> None:
    import torch

    from engine.attention.selection import create_backend
    from engine.native import loader, ops

    for name in ATTENTION_BACKENDS:
        try:
            if name == "native":
                loader.load(device)
                report.cpu_isa = ops.cpu_isa()
            create_backend(name, torch.device(device))
            usable, reason = True, f"it loads for {device}"
        except EngineError as error:
            usable, reason = False, str(error)
            if name == "native":
                report.problems.append(reason)
        report.attention_backends.append({"name": name, "usable": usable, "reason": reason})


def _examine_nccl(report: Report, gpu: Capability | None) -> None:
    from engine.distributed.nccl_library import candidates

    found = candidates(gpu)
    chosen = next((candidate for candidate in found if candidate.eligible), None)
    for candidate in found:
        version, reason = None, candidate.reason
        if candidate.path is not None:
            try:
                version = candidate.open().release
            except EngineError as error:
                reason = str(error)
                report.problems.append(reason)
        path = candidate.path and str(candidate.path)
        report.nccl.append(
            {
                "source": candidate.source,
                "path": path,
                "version": version,
                "chosen": candidate is chosen,
                "reason": reason,
            }
        )
