"""Random weights, for measuring speed."""

import re
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from engine.checkpoints.quantisation import ROUTER, Quantisation
from engine.layers.checkpoint import FLOATS, Scheme

_SIZE = 0.02


class DummyCheckpoint:
    """They are the same from run to run."""

    def __init__(
        self, dtype: torch.dtype | None = None, quantisation: Quantisation | None = None, *, routed: bool = False
    ) -> None:
        """Random attention makes a sequence's tokens alike. In a `routed` model the embedding outweighs it, or they
        would all choose the same experts."""
        self._embedding_size = 8.0 if routed else _SIZE
        self._dtype = dtype if dtype in FLOATS else torch.float32
        self._quantisation, self.is_quantised = quantisation, quantisation is not None

    def describe(self, name: str) -> Tensor | None:
        return None

    def scheme(self, layer: str) -> Scheme | None:
        if not self._quantisation or re.match(ROUTER, layer):
            return None
        # Asked which of several spellings it has, this claims the first, and lists of layers use the plainest.
        scheme = self._quantisation.scheme(layer.replace("model.language_model.model.", "model."))
        return replace(scheme, layout="random") if scheme and not self._quantisation.rounds else scheme

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def stored_name(self, name: str) -> str:
        return name

    def has_prefix(self, prefix: str) -> bool:
        return True

    def equal(self, first: str, second: str) -> bool:
        return True

    def skip(self, prefix: str) -> None:
        """Nothing is stored."""

    def account_for_unused(self, *, log: bool) -> None:
        """Nothing is stored."""

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(f"{name}{index}".encode()))
        centre = 1.0 if len(shape) == 1 and not name.endswith("bias") else 0.0
        size = self._embedding_size if name.endswith(("embed_tokens.weight", "embed.weight")) else _SIZE
        out.uniform_(centre - size, centre + size, generator=generator)
