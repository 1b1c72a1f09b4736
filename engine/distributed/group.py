"""The ranks that run one model."""

from functools import cache, reduce

import torch
import torch.distributed as dist
from torch import Tensor

from engine.distributed import nccl_library
from engine.distributed.mailboxes import open_mailboxes
from engine.distributed.nccl import Communicator
from engine.native import ops


class Group:
    """One rank alone, whose collectives do nothing."""

    replayable = True
    """Whether a step with its collectives can be recorded and run again."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a dense tensor in place."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stack every rank's dense tensor along a new first dimension."""
        return tensor[None]

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a dense tensor with rank 0's."""
        return tensor

    def minimum(self, value: int) -> int:
        """The least of the ranks' values. It also serves as a barrier."""
        return value


class GlooGroup(Group):
    """Ranks on CPUs, over torch's default process group."""

    replayable = False

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())

    def all_reduce(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        dist.all_gather(list(gathered), tensor)
        return gathered

    def broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, 0)
        return tensor

    def minimum(self, value: int) -> int:
        tensor = torch.tensor(value, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)


class SharedMemoryGroup(GlooGroup):
    """Ranks on the CPUs of one machine. Tensors go through shared memory, and gloo carries only the set-up."""

    replayable = True

    def __init__(self, mailboxes: Tensor) -> None:
        super().__init__()
        self._mailboxes = mailboxes

    def all_reduce(self, tensor: Tensor) -> Tensor:
        ops.shared_all_reduce(tensor, self._mailboxes, self.rank)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return ops.shared_all_gather(tensor, self._mailboxes, self.rank)

    def broadcast(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self.all_gather(tensor)[0])


class NcclGroup(GlooGroup):
    """Ranks on GPUs. Tensors go through our NCCL binding, and gloo carries only the set-up."""

    replayable = True

    def __init__(self, device: torch.device, ranks_here: int = 1) -> None:
        super().__init__()
        gpu = torch.cuda.get_device_capability(device)
        library = nccl_library.load(gpu, announce=self.rank == 0, several_machines=ranks_here < self.size)
        unique_id = [library.unique_id() if self.rank == 0 else b""]
        dist.broadcast_object_list(unique_id)
        self._communicator = Communicator(library, unique_id[0], self.rank, self.size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._communicator.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        self._communicator.all_gather(tensor, gathered)
        return gathered

    def broadcast(self, tensor: Tensor) -> Tensor:
        self._communicator.broadcast(tensor)
        return tensor


class OrderedSums(Group):
    """Adds the ranks' terms in their order. That of gloo and NCCL follows a tensor's size, and the place in it."""

    def __init__(self, inner: Group) -> None:
        super().__init__(inner.rank, inner.size)
        self._inner, self.replayable = inner, inner.replayable

    def all_reduce(self, tensor: Tensor) -> Tensor:
        first, *others = self._inner.all_gather(tensor)
        return tensor.copy_(reduce(Tensor.add_, others, first.float()))

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._inner.all_gather(tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        return self._inner.broadcast(tensor)

    def minimum(self, value: int) -> int:
        return self._inner.minimum(value)


def with_ordered_sums(group: Group) -> Group:
    """Two terms have one sum in either order, and shared memory always adds by rank."""
    return group if group.size <= 2 or isinstance(group, SharedMemoryGroup) else OrderedSums(group)


# A communicator is never freed, so the engines that one process loads in turn must share it.
_nccl_group = cache(NcclGroup)


def join(device: torch.device, ranks_here: int = 1) -> Group:
    """The group of this process, once torch's default process group has been set up with gloo.

    `ranks_here` is how many of the ranks are on this machine.
    """
    if device.type == "cuda":
        return _nccl_group(device, ranks_here)
    mailboxes = open_mailboxes() if ranks_here == dist.get_world_size() else None
    return GlooGroup() if mailboxes is None else SharedMemoryGroup(mailboxes)
