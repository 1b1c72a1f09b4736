"""Runs in each rank of tests/engine/distributed/test_group.py."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch

from engine.distributed.group import join, with_ordered_sums
from engine.executor.parallel import meet


class Probe:
    def __init__(self, rank, size, rendezvous):
        meet("cpu", rank, size, rendezvous)
        self.rank = rank

    def join(self, ranks_here, broken_rank=None, broken=None):
        fault = mock.patch(broken, side_effect=PermissionError("forbidden")) if self.rank == broken_rank else None
        with fault or contextlib.nullcontext():
            self.group = join(torch.device("cpu"), ranks_here)
        return type(self.group).__name__

    def collectives(self, size):
        """What the last rank got from each, since only rank 0's answer comes back."""
        ours = torch.arange(float(size)) + self.rank
        results = self.group.all_reduce(ours.clone()), self.group.all_gather(ours), self.group.broadcast(ours.clone())
        return [self.group.all_gather(result)[-1].tolist() for result in results]

    def ordered_sum(self, terms):
        return with_ordered_sums(self.group).all_reduce(torch.tensor(terms[self.rank])).tolist()

    def shared_files(self):
        return [
            line.split(maxsplit=5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if "rw-s" in line
        ]

    def die_during_all_reduce(self):
        if self.rank == 1:
            os.kill(os.getpid(), 9)
        self.group.all_reduce(torch.ones(1))
