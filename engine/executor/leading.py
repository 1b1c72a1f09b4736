"""Under torchrun, a rank that alone knows the requests sends its plans to the others."""

from datetime import timedelta

import torch.distributed as dist

from engine.scheduling.plan import Masks, Plan

Message = Plan | Masks | list[Plan]
"""A list is for the draft model."""


class Channel:
    def __init__(self) -> None:
        # A server may be idle for any time. It is the executor's heartbeat that notices a lost rank.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))

    def share(self, message: Message | None) -> Message | None:
        """Every rank gets rank 0's argument."""
        box = [message]
        dist.broadcast_object_list(box, 0, self._group)
        return box[0]
