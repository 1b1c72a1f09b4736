"""Ranks that torchrun started, on one machine or several. Each runs the whole program, and they keep in step."""

import atexit
import functools
import logging
import os
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.executor.parallel import SHARE_GPU, gpu_sharing_variables, place
from engine.runner.runner import Placement

SILENCE_SECONDS = 20

logger = logging.getLogger(__name__)


def launched() -> bool:
    return dist.is_torchelastic_launched()


def placement(config: EngineConfig) -> Placement:
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if config.tensor_parallel_size != size:
        raise ConfigError(
            f"torchrun started {size} ranks, but tensor_parallel_size is {config.tensor_parallel_size}. Use {size}."
        )
    if config.device == "cuda":
        os.environ.update(gpu_sharing_variables(rank, local_size, allowed=os.environ.get(SHARE_GPU) == "1"))
    _connect()
    return place(config.device, local_rank, local_size)


@functools.cache
def _connect() -> None:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    elif "gloo" not in dist.get_backend_config():
        raise ConfigError("The engine needs torch's default process group to use gloo. Let the engine set it up.")
    leaving = threading.Event()
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE_SECONDS))
    heart = threading.Thread(target=_beat, args=(group, leaving), name="engine-heartbeat", daemon=True)
    heart.start()
    atexit.register(heart.join)
    atexit.register(leaving.set)


def _beat(group: dist.ProcessGroup, leaving: threading.Event) -> None:
    """A lost host closes no connection, and nothing but an exit gets a rank out of a collective that waits for it."""
    staying = torch.ones(1, device="cpu")
    while staying.item():
        staying.fill_(not leaving.wait(1))
        try:
            dist.all_reduce(staying, dist.ReduceOp.MAX, group)
        except RuntimeError:
            logger.error(
                "error: A rank has died, or its host was silent for %d s, so rank %d stops. Start the job again.",
                SILENCE_SECONDS,
                dist.get_rank(),
            )
            os._exit(1)
