"""Checks that the engine can run as configured, and starts its ranks."""

import logging
from pathlib import Path

import torch

from engine.config import EngineConfig
from engine.errors import InstallationError
from engine.executor import torchrun
from engine.executor.base import Executor, LocalExecutor
from engine.executor.parallel import ParallelExecutor
from engine.installation import build_record, machine
from engine.runner.loading import Placement

logger = logging.getLogger(__name__)


def resolve_device(device: str) -> str:
    """Settle "auto", and refuse a wheel that does not fit, with the words of `engine doctor`."""
    record = build_record.read()
    if problem := machine.wheel_problem(record):
        raise InstallationError(problem)
    if device == "cpu":
        return device
    driver = machine.find_driver()
    if device == "auto" and not (driver and driver.has_hardware):
        if why := machine.missing_gpu(driver, torch.version.cuda):
            logger.warning('%s Running on the CPU. The device "cuda" makes this an error, and "cpu" hides it.', why)
        return "cpu"
    problems = machine.cuda_problems(record, driver, torch.version.cuda)
    if device == "auto" and torch.version.cuda is None:
        logger.warning("Running on the CPU although there is a GPU: %s", problems[0])
        return "cpu"
    if problems:
        raise InstallationError(" ".join(problems))
    return "cuda"


def start(config: EngineConfig, folder: Path) -> Executor:
    if config.tensor_parallel_size > 1 and torchrun.launched():
        return torchrun.TorchrunExecutor(config, folder)
    if config.tensor_parallel_size > 1:
        return ParallelExecutor(config, folder)
    if config.device == "cuda" and torchrun.launched():
        torch.cuda.set_device(torchrun.local_gpu())
    device = torch.device("cuda", torch.cuda.current_device()) if config.device == "cuda" else torch.device("cpu")
    return LocalExecutor(config, folder, Placement(device))
