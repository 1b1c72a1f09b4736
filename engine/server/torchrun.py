"""Serving under torchrun: rank 0 takes the requests, and the others run the plans that it sends them."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch.distributed as dist

from engine.common import logs
from engine.config import EngineConfig
from engine.errors import ConfigError, EngineError
from engine.executor.torchrun import TorchrunExecutor, launched
from engine.loop.core import Engine

logger = logging.getLogger(__name__)


def has_followed(config: EngineConfig) -> bool:
    """Any rank but 0 does all of its work in here."""
    logs.configure()
    if launched() and (size := int(os.environ["WORLD_SIZE"])) != config.tensor_parallel_size:
        raise ConfigError(f"torchrun started {size} ranks, so give --tensor-parallel-size {size}.")
    if not launched() or os.environ["RANK"] == "0":
        return False
    config = replace(config, skip_tokenizer_init=True, tokenizer=None)
    with closing(Engine.load(config)) as engine, _exiting_on_failure():
        # torchrun passes a signal to every rank, and rank 0 needs the others while it drains.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        assert isinstance(engine.executor, TorchrunExecutor)
        engine.executor.follow()
    return True


@contextmanager
def leading(config: EngineConfig) -> Iterator[Engine]:
    """An engine whose plans reach its followers, if it has any."""
    with closing(Engine.load(config)) as engine, ExitStack() as stack:
        if isinstance(engine.executor, TorchrunExecutor):
            stack.enter_context(_exiting_on_failure())
            stack.enter_context(engine.executor.leading())
        yield engine


@contextmanager
def _exiting_on_failure() -> Iterator[None]:
    """An orderly exit would wait for the other ranks, which are waiting for this one."""
    try:
        yield
    except BaseException as error:
        logger.error("error: Rank %d stops. %s", dist.get_rank(), error, exc_info=not isinstance(error, EngineError))
        os._exit(1)
