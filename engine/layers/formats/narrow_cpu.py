"""Quantised matrices on the CPU."""

import torch
import torch.nn.functional as F

from engine.layers.arena import Arena
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.packed import packed_matrix
from engine.layers.formats.quantised import Quantised
from engine.native.ops import PANEL


def cpu_matrix(quantised: Quantised, dtype: torch.dtype, arena: Arena, *, transient: bool) -> Matrix:
    outputs = len(quantised.codes)
    padded = F.pad(quantised.dense(), (0, 0, 0, -outputs % PANEL))
    return packed_matrix(padded, outputs, dtype, arena if transient else None)
