"""Where a quantised matrix's codes come from: a checkpoint in one of its makers' layouts, rounding, or chance."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.errors import ModelError
from engine.layers.checkpoint import Layout, Scheme
from engine.layers.formats.quantised import BLOCK
from engine.layers.formats.rounding import round_weights
from engine.layers.weights import Weights

FP8 = torch.float8_e4m3fn
_SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)
_INDEX_TYPES = (torch.int32, torch.int64)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_DAMAGED = "Download the model again."


class Rows(NamedTuple):
    """Part of a matrix. The fields are those of `Quantised`, but its groups need be neither even nor in order."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None


class Source(ABC):
    """One [outputs, inputs] projection."""

    def __init__(self, weights: Weights, scheme: Scheme, outputs: int, inputs: int) -> None:
        self.weights, self.scheme, self.outputs, self.inputs = weights, scheme, outputs, inputs

    @property
    def group(self) -> int:
        return min(self.scheme.group or self.inputs, self.inputs)

    @cached_property
    def group_of(self) -> Tensor:
        """Each input's group, on the CPU."""
        return torch.arange(self.inputs, device="cpu") // self.group

    @abstractmethod
    def read(self, rows: range, columns: range, groups: range) -> Rows:
        """On the model's device."""


class _Rounded(Source):
    @cached_property
    def group(self) -> int:
        return round_weights(torch.zeros(1, self.inputs + -self.inputs % BLOCK, device="cpu"), self.scheme.width).group

    def read(self, rows: range, columns: range, groups: range) -> Rows:
        # Whole rows, in the checkpoint's own type, so that neither the ranks nor the model's type move a weight.
        stored = replace(self.weights, dtype=self.weights.checkpoint.dtype(self.weights.prefix + "weight"))
        dense = stored.read("weight", self.outputs, self.inputs, rows=rows)
        whole = round_weights(F.pad(dense, (0, -self.inputs % BLOCK)), self.scheme.width)
        if not whole.scales.isfinite().all():
            raise ModelError(f"{self.weights.prefix}weight holds NaN or an infinity, so cannot be rounded. {_DAMAGED}")
        return Rows(whole.codes[:, _slice(columns)], whole.scales[:, _slice(groups)])


class _Random(Source):
    @cached_property
    def group_of(self) -> Tensor:
        # Projections of one input share their order, as they do in a real checkpoint.
        order = torch.randperm(self.inputs, generator=torch.Generator().manual_seed(0), device="cpu")
        return (order if self.scheme.act_order else order.sort().values) // self.group

    def read(self, rows: range, columns: range, groups: range) -> Rows:
        seed = zlib.crc32(f"{self.weights.prefix}{self.weights.part}{rows}{columns}".encode())
        generator = torch.Generator(self.weights.device).manual_seed(seed)

        def uniform(width: int, low: float, high: float) -> Tensor:
            return torch.empty(len(rows), width, device=self.weights.device).uniform_(low, high, generator=generator)

        centre = 2 ** (self.scheme.bits - 1)
        scales = uniform(len(groups), 0.01 / centre, 0.02 / centre)
        codes = uniform(len(columns), 1 - centre, centre - 1)
        if self.scheme.width == "fp8":
            return Rows(codes.to(FP8), scales)
        if self.scheme.width == "fp4":
            return Rows(uniform(len(columns), 0, 15.5).byte(), scales.log2_().round_().exp2_().bfloat16())
        zeros = None if self.scheme.symmetric else uniform(len(groups), centre - 1, centre + 2).byte()
        return Rows(codes.round_().add_(centre).byte(), scales.half(), zeros)


class _Stored(Source):
    """`outputs` counts all the projections that are stored as one, as GPT-2's query, key and value are."""

    index_name: str

    def __init__(self, weights: Weights, scheme: Scheme, outputs: int, inputs: int) -> None:
        super().__init__(weights, scheme, outputs * weights.part[1], inputs)
        self._first_row = outputs * weights.part[0]
        self._group_count = -(-inputs // self.group)

    @cached_property
    def group_of(self) -> Tensor:
        if not (self.scheme.act_order or self._has(self.index_name)):
            return torch.arange(self.inputs, device="cpu") // self.group
        index = self._read(self.index_name, _INDEX_TYPES, (self.inputs,)).long().cpu()
        if index.min() < 0 or index.max() >= self._group_count:
            raise self._damaged(self.index_name, f"a group outside 0 to {self._group_count - 1}")
        return index

    def read(self, rows: range, columns: range, groups: range) -> Rows:
        return self._rows(range(self._first_row + rows.start, self._first_row + rows.stop), columns, groups)

    @abstractmethod
    def _rows(self, rows: range, columns: range, groups: range) -> Rows: ...

    def _has(self, name: str) -> bool:
        return self.weights.checkpoint.describe(self.weights.prefix + name) is not None

    def _describe(self, name: str) -> Tensor:
        if (stored := self.weights.checkpoint.describe(self.weights.prefix + name)) is None:
            raise ModelError(f"The weights lack {self.weights.prefix}{name}. Do they belong to this config.json?")
        return stored

    def _read(
        self, name: str, types: Collection[torch.dtype], shape: tuple[int, ...], *spans: range, transposed: bool = False
    ) -> Tensor:
        """`shape`, `spans` and the result are the other way round from what is stored, if that is `transposed`."""
        if (dtype := self._describe(name).dtype) not in types:
            raise ModelError(
                f"{self.weights.prefix}{name} has the type {dtype}, but config.json implies "
                f"{' or '.join(map(str, types))}. Use the weights' own config.json."
            )
        step, spans = -1 if transposed else 1, spans or tuple(map(range, shape))
        out = torch.empty([len(span) for span in spans[::step]], dtype=dtype, device=self.weights.device)
        self.weights.checkpoint.read(self.weights.prefix + name, shape[::step], tuple(map(_slice, spans[::step])), out)
        return out.t() if transposed else out

    def _unpacked(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, *, transposed: bool = False
    ) -> Tensor:
        """Part of a matrix of codes whose rows are packed into int32 words, from the lowest bits up."""
        each = 32 // self.scheme.bits
        span = range(columns.start // each, -(-columns.stop // each))
        words = self._read(name, [torch.int32], (shape[0], -(-shape[1] // each)), rows, span, transposed=transposed)
        return self._fields(name, words).flatten(1)[:, columns.start % each :][:, : len(columns)]

    def _fields(self, name: str, words: Tensor) -> Tensor:
        """[rows, words, codes in a word]."""
        octets = words.contiguous().view(-1).view(torch.uint8).view(*words.shape, 4)
        return torch.stack([octets & 15, octets >> 4], -1).flatten(2) if self.scheme.bits == 4 else octets

    def _finite(self, name: str, scales: Tensor) -> Tensor:
        scales = scales.float() if scales.itemsize == 1 else scales
        if not scales.isfinite().all():
            raise self._damaged(name, "NaN or an infinity")
        return scales

    def _damaged(self, name: str, content: str) -> ModelError:
        return ModelError(f"{self.weights.prefix}{name} holds {content}. {_DAMAGED}")


class _Plain(_Stored):
    """A code in each element of `weight`: FP8 from any maker, and compressed-tensors' unpacked int8."""

    index_name = "weight_g_idx"

    def _rows(self, rows: range, columns: range, groups: range) -> Rows:
        if self.scheme.width == "fp8":
            # Inputs either stay wide or get a scale for each token, and both lose less.
            for name in ("input_scale", "input_zero_point", "activation_scale"):
                self.weights.checkpoint.skip(self.weights.prefix + name)
        # Despite its name, the first multiplies too.
        name = next(filter(self._has, ("weight_scale_inv", "scale")), "weight_scale")
        codes = self._codes(rows, columns)
        scales = self._finite(name, self._by_group(name, _SCALE_TYPES, rows, groups))
        has_zeros = not self.scheme.symmetric or (self.scheme.width != "fp8" and self._has("weight_zero_point"))
        return Rows(codes, scales, self._zeros(rows, groups) if has_zeros else None)

    @property
    def _transposed(self) -> bool:
        return self.weights.transposed

    def _codes(self, rows: range, columns: range) -> Tensor:
        dtype = FP8 if self.scheme.width == "fp8" else torch.int8
        codes = self._read("weight", [dtype], (self.outputs, self.inputs), rows, columns, transposed=self._transposed)
        if dtype != FP8:
            return self._unsigned("weight", codes)
        if (codes.view(torch.uint8) & 127).eq_(127).any():
            raise self._damaged("weight", "NaN")
        return codes

    def _zeros(self, rows: range, groups: range) -> Tensor:
        return self._unsigned("weight_zero_point", self._by_group("weight_zero_point", [torch.int8], rows, groups))

    def _unsigned(self, name: str, signed: Tensor) -> Tensor:
        codes: Tensor = signed.view(torch.uint8) + 2 ** (self.scheme.bits - 1)
        if self.scheme.bits == 4 and (codes > 15).any():
            raise self._damaged(name, "a value that needs more than 4 bits")
        return codes

    def _by_group(self, name: str, types: Collection[torch.dtype], rows: range, groups: range) -> Tensor:
        """[rows, groups] of what is stored once for the tensor, for each output, or for each group or block."""
        stored, height = self._describe(name), self.scheme.height
        if not self.scheme.group and (stored.numel() == 1 or stored.squeeze().shape == (self.outputs,)):
            return self._read(name, types, tuple(stored.shape)).view(-1, 1).expand(self.outputs, 1)[_slice(rows)]
        bands = range(rows.start // height, -(-rows.stop // height))
        shape = -(-self.outputs // height), self._group_count
        blocks = self._read(name, types, shape, bands, groups, transposed=self._transposed)
        blocks = blocks.float() if blocks.dtype == torch.float8_e8m0fnu else blocks
        return blocks[torch.arange(rows.start, rows.stop, device=blocks.device) // height - bands.start]


class _PackQuantized(_Plain):
    """compressed-tensors' integers. Codes are packed along the inputs, and zeros along the outputs."""

    _transposed = False

    def _codes(self, rows: range, columns: range) -> Tensor:
        shape = self.outputs, self.inputs
        if (
            self._has("weight_shape")
            and (said := tuple(self._read("weight_shape", _INDEX_TYPES, (2,)).tolist())) != shape
        ):
            raise ModelError(
                f"{self.weights.prefix}weight_shape is {said}, but config.json implies {shape}. "
                "Use the weights' own config.json."
            )
        return self._unpacked("weight_packed", shape, rows, columns)

    def _zeros(self, rows: range, groups: range) -> Tensor:
        if self._describe("weight_zero_point").dtype == torch.int8:  # By tensor or block, or from an early release.
            return super()._zeros(rows, groups)
        return self._unpacked("weight_zero_point", (self._group_count, self.outputs), groups, rows, transposed=True).t()


class _Mxfp4(_Plain):
    """Two E2M1 codes to a byte, the low half first, and scales that are powers of two."""

    def _rows(self, rows: range, columns: range, groups: range) -> Rows:
        codes, scales, _ = super()._rows(rows, columns, groups)
        return Rows(codes, scales.bfloat16() if torch.equal(scales.bfloat16().float(), scales) else scales)

    def _codes(self, rows: range, columns: range) -> Tensor:
        shape, span = (self.outputs, -(-self.inputs // 2)), range(columns.start // 2, -(-columns.stop // 2))
        pairs = self._read("weight", (torch.int8, torch.uint8), shape, rows, span).view(torch.uint8)
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)[:, columns.start % 2 :][:, : len(columns)]


class _Mxfp4Blocks(_Stored):
    """The same codes as gpt-oss stores them: 16 bytes for each group, and the scales as bare exponents."""

    index_name = "g_idx"

    def _rows(self, rows: range, columns: range, groups: range) -> Rows:
        shape, pairs = (self.outputs, self._group_count), range(self.group // 2)
        blocks = self._read("blocks", [torch.uint8], (*shape, len(pairs)), rows, groups, pairs)
        codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(1)[:, columns.start % self.group :]
        exponents = self._read("scales", [torch.uint8], shape, rows, groups)
        return Rows(codes[:, : len(columns)], self._finite("scales", exponents.view(torch.float8_e8m0fnu)).bfloat16())


class _Gptq(_Stored):
    """Everything is stored inputs first. Codes are packed along the inputs, and zeros along the outputs."""

    index_name = "g_idx"

    def _rows(self, rows: range, columns: range, groups: range) -> Rows:
        codes, shape = self._codes(rows, columns), (self._group_count, self.outputs)
        scales = self._finite("scales", self._read("scales", _SCALE_TYPES, shape, groups, rows))
        return Rows(codes, scales.t(), self._unpacked("qzeros", shape, groups, rows).t())

    def _codes(self, rows: range, columns: range) -> Tensor:
        return self._unpacked("qweight", (self.outputs, self.inputs), rows, columns, transposed=True)


class _GptqV1(_Gptq):
    """Zeros are stored less one."""

    def _fields(self, name: str, words: Tensor) -> Tensor:
        fields = super()._fields(name, words)
        return (fields + 1) & (2**self.scheme.bits - 1) if name == "qzeros" else fields


class _GptqModelV1(_Gptq):
    """GPTQModel takes the ones from whole words, so a zero of 0 borrows from its neighbour."""

    def _fields(self, name: str, words: Tensor) -> Tensor:
        ones = 0x11111111 if self.scheme.bits == 4 else 0x01010101
        return super()._fields(name, words + ones if name == "qzeros" else words)


class _Awq(_Gptq):
    """As GPTQ, but codes too are packed along the outputs, and a word's eight are interleaved."""

    def _codes(self, rows: range, columns: range) -> Tensor:
        return self._unpacked("qweight", (self.inputs, self.outputs), columns, rows).t()

    def _fields(self, name: str, words: Tensor) -> Tensor:
        return super()._fields(name, words)[..., _AWQ_ORDER]


_SOURCES: dict[Layout, type[Source]] = {
    "plain": _Plain,
    "pack-quantized": _PackQuantized,
    "awq": _Awq,
    "gptq": _GptqV1,
    "gptqmodel": _GptqModelV1,
    "gptq_v2": _Gptq,
    "mxfp4": _Mxfp4,
    "mxfp4_blocks": _Mxfp4Blocks,
    "rounded": _Rounded,
    "random": _Random,
}


def open_source(weights: Weights, outputs: int, inputs: int) -> Source | None:
    """None for a projection that is not quantised."""
    scheme = weights.checkpoint.scheme(weights.prefix.removesuffix("."))
    return _SOURCES[scheme.layout](weights, scheme, outputs, inputs) if scheme else None


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)
