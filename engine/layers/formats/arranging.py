"""Brings a rank's share of quantised projections into the one form, whose groups are even and in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.formats.quantised import BLOCK, Quantised
from engine.layers.formats.sources import FP8, Source

# The weights read at once, which bounds what loading needs beside the result.
_AT_ONCE = {"cpu": 2**21, "cuda": 2**24}


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Columns sorted by group, each group filled up to whole blocks with weights of zero.

    That one step serves act-order, a share that cuts a group, and a width that blocks do not divide.
    """

    inputs: Tensor
    """The input of each column. Padding repeats one of its group's, so brings no new extreme into a block."""
    places: Tensor
    """The column of each input."""
    groups: Tensor
    """The source's group behind each of the new ones, which are as long as they can all be."""

    @classmethod
    def of(cls, group_of: Tensor) -> "Arrangement":
        ordered, order = group_of.sort(stable=True)
        groups, counts = ordered.unique_consecutive(return_counts=True)
        sizes = counts + -counts % BLOCK
        firsts, starts = counts.cumsum(0) - counts, sizes.cumsum(0) - sizes
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order)) + (starts - firsts).repeat_interleave(counts)
        inputs = order[firsts].repeat_interleave(sizes)
        inputs[places] = torch.arange(len(order))
        return cls(inputs, places, groups.repeat_interleave(sizes // math.gcd(*sizes.tolist())))

    @property
    def moves_nothing(self) -> bool:
        return torch.equal(self.inputs, torch.arange(len(self.places)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Arrangement)
            and torch.equal(self.inputs, other.inputs)
            and torch.equal(self.groups, other.groups)
        )


def gather(shares: Sequence[tuple[Source, range]], columns: range, arrangement: Arrangement, padding: int) -> Quantised:
    """These rows of each source, one below the other, and then `padding` rows of zeros."""
    first = shares[0][0]
    device, fp8 = first.weights.device, first.scheme.width == "fp8"
    centre = 0 if first.scheme.width in ("fp8", "fp4") else 2 ** (first.scheme.bits - 1)
    groups = range(int(arrangement.groups[0]), int(arrangement.groups[-1]) + 1)
    chosen, places = (arrangement.groups - groups.start).to(device), arrangement.places.to(device)
    outputs = sum(len(rows) for _, rows in shares) + padding
    codes = torch.full((outputs, len(arrangement.inputs)), centre, dtype=torch.uint8, device=device)
    zeros = torch.full((outputs, len(chosen)), centre, dtype=torch.uint8, device=device)
    scales, done, step = [], 0, max(1, _AT_ONCE[device.type] // first.inputs)
    for source, rows in shares:
        for start in range(0, len(rows) or 1, step):
            read = source.read(rows[start : start + step], columns, groups)
            here, done = slice(done, done + len(read.codes)), done + len(read.codes)
            scales.append(read.scales[:, chosen])
            if read.zeros is not None:
                zeros[here] = read.zeros[:, chosen]
            if arrangement.moves_nothing:
                codes[here] = read.codes.view(torch.uint8)
            else:
                codes[here].unflatten(1, (len(chosen), -1)).copy_(zeros[here, :, None])
                codes[here].index_copy_(1, places, read.codes.view(torch.uint8))
    return Quantised(
        codes.view(FP8) if fp8 else codes,
        F.pad(torch.cat(scales), (0, 0, 0, padding)),
        zeros if (zeros != centre).any() else None,  # GPTQ stores them also where it is symmetric.
        first.scheme.bits,
        rounds_inputs=first.scheme.activations is not None,
        is_fp4=first.scheme.width == "fp4",
    )
