"""What all the layers of one rank share as they run."""

from dataclasses import dataclass, field

from engine.attention.backend import Backend
from engine.distributed.group import Group
from engine.distributed.sharding import share
from engine.layers.arena import Arena


@dataclass(frozen=True)
class Runtime:
    group: Group
    backend: Backend
    arena: Arena = field(default_factory=Arena)
    mixtures: list[int] = field(default_factory=list)
    """The number of experts in each, as they are built."""
    invariant: bool = False
    """Whether a row's results must have the same bits in any step."""

    def share(self, count: int) -> range:
        """This rank's part of that many things."""
        return share(count, self.group.rank, self.group.size)
