"""Memory that the ranks on one machine share. It has no name in any file system, so nothing outlives them."""

import contextlib
import logging
import mmap
import os
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

# Tensors pass in pieces of half this size, which stay in the cache.
MAILBOX_BYTES = 256 * 2**10

logger = logging.getLogger(__name__)


def open_mailboxes() -> Tensor | None:
    """[ranks, MAILBOX_BYTES] zeros, or None on every rank if one cannot reach them. All ranks must call this.

    Rank 0 makes an anonymous file, and holds it open until the others have opened it through /proc.
    """
    size, problem, memory = dist.get_world_size(), None, None
    with contextlib.ExitStack() as stack:
        address = ["", f"pinion-{uuid.uuid4().hex}"]
        if dist.get_rank() == 0:
            try:
                descriptor = os.memfd_create(address[1])
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size * MAILBOX_BYTES)
                address[0] = f"/proc/{os.getpid()}/fd/{descriptor}"
            except (AttributeError, OSError) as error:
                problem = str(error)
        dist.broadcast_object_list(address)
        try:
            memory = _map(Path(address[0]), address[1], size * MAILBOX_BYTES)
        except (OSError, ValueError) as error:
            problem = problem or str(error)
        problems: list[str | None] = [None] * size
        dist.all_gather_object(problems, problem)
    if memory is not None and not any(problems):
        return torch.frombuffer(memory, dtype=torch.uint8).view(size, MAILBOX_BYTES)
    if dist.get_rank() == 0:
        logger.warning(
            "The ranks cannot share memory, so they use gloo, which is slower: %s.", max(filter(None, problems))
        )
    return None


def _map(link: Path, name: str, size: int) -> mmap.mmap:
    # In another PID namespace, the same link could lead to a stranger's file.
    if name not in str(link.readlink()):
        raise OSError(f"{link} is not rank 0's")
    with link.open("r+b") as file:
        return mmap.mmap(file.fileno(), size)
