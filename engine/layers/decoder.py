"""A stack of decoder layers, and the point in it from which unread rows can be dropped."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.layers.attention import Attention
from engine.layers.embedding import Embedding
from engine.layers.mlp import FeedForward
from engine.layers.norm import Norm


class Layer:
    """The usual pre-norm layer. The stream between layers is `hidden + residual`, summed inside the next norm."""

    def __init__(self, attention_norm: Norm, attention: Attention, mlp_norm: Norm, mlp: FeedForward) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def before_attention(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual."""
        return self.attention_norm.with_residual(hidden, residual)

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return self.mlp(self.mlp_norm(attended, residual)), residual


class State(NamedTuple):
    """What crosses the trim point, one row a token."""

    x: Tensor
    residual: Tensor
    embedded: Tensor


class Decoder(ABC):
    """A model. The last layer that owns KV splits it into a trunk and a tail.

    Later steps read nothing of a row but its KV, and the trunk ends where the last KV is written. So the tail need
    run only on the rows whose logits are wanted.
    """

    layers: Sequence[Layer]
    head: Embedding
    logit_cap: float | None = None

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        """The head's input."""

    @property
    def caches(self) -> list[LayerCache]:
        return [layer.attention.cache for layer in self.layers if layer.attention.owns_cache]

    @property
    def step_bytes(self) -> int:
        """The size of the attention, feed-forward and head matrices that one token goes through."""
        matrices = [*self.head.matrices, *(matrix for layer in self.layers for matrix in layer.attention.matrices)]
        return sum(matrix.nbytes for matrix in matrices) + sum(layer.mlp.step_bytes for layer in self.layers)

    @cached_property
    def _last_owner(self) -> int:
        return max(index for index, layer in enumerate(self.layers) if layer.attention.owns_cache)

    def trunk(self, batch: Batch, *, trimming: bool) -> State:
        """Run up to the last owner's attention. When trimming, write its KV too, as the tail will lack the rows."""
        batch.embedded = self.embed(batch)
        first = self.layers[0].before_attention(batch.embedded, None)
        x, residual = self._run(range(self._last_owner), *first, batch)
        if trimming:
            self.layers[self._last_owner].attention.write_kv(x, batch)
        return State(x, residual, batch.embedded)

    def tail(self, state: State, batch: Batch) -> Tensor:
        batch.embedded = state.embedded
        x, residual = self._run(range(self._last_owner, len(self.layers) - 1), state.x, state.residual, batch)
        last = self.layers[-1]
        return self.finish(*last.after_attention(last.attention(x, batch), residual, batch))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(hidden)
        return torch.tanh(logits.float() / self.logit_cap).mul_(self.logit_cap) if self.logit_cap else logits

    def _run(self, indices: range, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From the attention input of the first of these layers to that of the layer after the last."""
        for index in indices:
            layer = self.layers[index]
            output = layer.after_attention(layer.attention(x, batch), residual, batch)
            x, residual = self.layers[index + 1].before_attention(*output)
        return x, residual
