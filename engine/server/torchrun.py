"""Serving under torchrun: rank 0 takes the requests, and the others run the plans that it sends them."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch.distributed as dist

from engine.config import EngineConfig
from engine.errors import ConfigError, EngineError
from engine.executor.torchrun import TorchrunExecutor, launched
from engine.loop.core import Engine

logger = logging.getLogger(__name__)


def is_follower(config: EngineConfig) -> bool:
    if not launched():
        return False
    if (size := int(os.environ["WORLD_SIZE"])) != config.tensor_parallel_size:
        raise ConfigError(f"torchrun started {size} ranks, so give --tensor-parallel-size {size}.")
    return int(os.environ["RANK"]) > 0


def follow(config: EngineConfig) -> None:
    with (
        closing(Engine.load(replace(config, skip_tokenizer_init=True, tokenizer=None))) as engine,
        _exiting_on_failure(),
    ):
        # torchrun passes a signal to every rank, and rank 0 needs the others while it drains.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        assert isinstance(engine.executor, TorchrunExecutor)
        engine.executor.follow()


@contextmanager
def leading(engine: Engine) -> Iterator[None]:
    """Inside this block the engine's plans reach its followers, if it has any."""
    if not isinstance(engine.executor, TorchrunExecutor):
        yield
        return
    with _exiting_on_failure(), engine.executor.leading():
        yield


@contextmanager
def _exiting_on_failure() -> Iterator[None]:
    """An orderly exit would wait for the other ranks, which are waiting for this one."""
    try:
        yield
    except BaseException as error:
        logger.error("error: Rank %d stops. %s", dist.get_rank(), error, exc_info=not isinstance(error, EngineError))
        os._exit(1)
