"""A stack of decoder layers, and the point in it from which unread rows can be dropped."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.kv_cache import Cache
from engine.attention.states import RecurrentState
from engine.layers.attention import AttentionBlock
from engine.layers.embedding import Embedding
from engine.layers.mlp import FeedForward
from engine.layers.norm import Norm
from engine.native import ops

State = Sequence[Tensor]
"""What the trunk hands to the tail, with a row for each token."""


class Layer:
    """The usual pre-norm layer. The stream between layers is `hidden + residual`, summed inside the next norm."""

    def __init__(self, attention_norm: Norm, attention: AttentionBlock, mlp_norm: Norm, mlp: FeedForward) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def before_attention(self, hidden: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual."""
        return self.attention_norm.with_residual(hidden, residual)

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.mlp(self.mlp_norm(attended, residual)), residual


class Decoder(ABC):
    """A `SplitModel`. The last layer with a cache that must hold every row splits it into a trunk and a tail.

    Later steps read nothing of a row but what is cached, and the trunk ends where that layer's caches are written. So
    the tail need run only on the rows whose logits are wanted, and on those before them that fill its own windows.
    """

    layers: Sequence[Layer]
    head: Embedding
    logit_cap: float | None = None
    carried: tuple[str, ...] = ()
    """The entries of `Batch.memo`, one row a token, that the tail needs from the trunk."""
    cpu_replays = True
    gpu_graphs = True

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        """The head's input."""

    @property
    def caches(self) -> list[Cache]:
        return [cache for layer in self.layers for cache in layer.attention.caches]

    @property
    def states(self) -> list[RecurrentState]:
        return [state for layer in self.layers for state in layer.attention.states]

    @property
    def tail_caches(self) -> list[Cache]:
        """The windows of the layers after the split, in order."""
        return [cache for layer in self.layers[self.split + 1 :] for cache in layer.attention.caches]

    @property
    def step_bytes(self) -> int:
        """The size of the attention, feed-forward and head matrices that one token goes through."""
        matrices = [*self.head.matrices, *(matrix for layer in self.layers for matrix in layer.attention.matrices)]
        return sum(matrix.nbytes for matrix in matrices) + sum(layer.mlp.step_bytes for layer in self.layers)

    @cached_property
    def split(self) -> int:
        blocks = [layer.attention for layer in self.layers]
        whole = (block.states or not all(cache.may_start_late for cache in block.caches) for block in blocks)
        return max((index for index, holds_all in enumerate(whole) if holds_all), default=0)

    def whole(self, batch: Batch) -> Tensor:
        return self._from_split(*self._to_split(batch), batch)

    def trunk(self, batch: Batch) -> State:
        """Cache every row up to the split layer's own caches. The results have one row a token."""
        x, residual = self._to_split(batch)
        self.layers[self.split].attention.write_kv(x, batch)
        return x, residual, batch.embedded, *(batch.memo[name] for name in self.carried)

    def tail(self, batch: Batch, *state: Tensor) -> Tensor:
        """Go on with some rows of the trunk's results."""
        x, residual, batch.embedded, *carried = state
        batch.memo.update(zip(self.carried, carried, strict=True))
        return self._from_split(x, residual, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(hidden)
        return ops.activation(logits.float() / cap, "tanh").mul_(cap) if (cap := self.logit_cap) else logits

    def _to_split(self, batch: Batch) -> tuple[Tensor, Tensor]:
        batch.embedded = self.embed(batch)
        return self._run(range(self.split), *self.layers[0].before_attention(batch.embedded, None, batch), batch)

    def _from_split(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        x, residual = self._run(range(self.split, len(self.layers) - 1), x, residual, batch)
        last = self.layers[-1]
        return self.finish(*last.after_attention(last.attention(x, batch), residual, batch))

    def _run(self, indices: range, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From the attention input of the first of these layers to that of the layer after the last."""
        for index in indices:
            layer = self.layers[index]
            output = layer.after_attention(layer.attention(x, batch), residual, batch)
            x, residual = self.layers[index + 1].before_attention(*output, batch)
        return x, residual
