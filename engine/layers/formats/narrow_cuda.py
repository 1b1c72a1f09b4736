"""Quantised matrices on a GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.formats.dense import DenseMatrix
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.quantised import Quantised
from engine.native import ops
from engine.native.cuda_narrow import (
    CODES,
    SCALE_ROWS,
    NarrowWeights,
    arrange,
    grouped_widening_linear,
    round_to_fp8,
    widen_matrix,
    widening_linear,
)
from engine.native.experts import Gate, Groups, PairedGate

# Past this many rows, widening the matrix for torch's product costs less than that product saves.
_MOST_NARROW_ROWS = 512
# Past this many, so does rounding the rows for its FP8 product, where that is allowed.
_MOST_UNROUNDED_ROWS = 64
_FP8_CAPABILITY = (8, 9)
_FP8_MULTIPLE = 16


class NarrowCudaMatrix(Matrix):
    def __init__(self, weights: NarrowWeights, *, in_fp8: bool, invariant: bool) -> None:
        """With `in_fp8`, products of many rows are in FP8 on both sides. An `invariant` one never changes method."""
        super().__init__(weights.codes)
        self._weights, self._in_fp8 = weights, in_fp8 and len(weights.codes) % _FP8_MULTIPLE == 0
        self._invariant = invariant
        narrow_rows = math.inf if invariant else _MOST_UNROUNDED_ROWS if self._in_fp8 else _MOST_NARROW_ROWS
        self._narrow_rows = 0 if weights.scales.dtype == torch.float32 else narrow_rows

    def product(self, x: Tensor) -> Tensor:
        if 0 < len(x) <= self._narrow_rows:
            return widening_linear(x, self._weights, self.bias, invariant=self._invariant)
        if self._invariant or not self._in_fp8:
            return (ops.ordered_linear if self._invariant else F.linear)(x, widen_matrix(self._weights), self.bias)
        codes, scales = round_to_fp8(x)
        weight, row_scales = self.weight.view(codes.dtype).t(), self._weights.row_scales[None]
        return torch._scaled_mm(codes, weight, scales, row_scales, self.bias, out_dtype=x.dtype, use_fast_accum=True)

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if 0 < len(x) <= self._narrow_rows and len(self.weight) % (2 * SCALE_ROWS) == 0:
            return widening_linear(x, self._weights, self.bias, kind, invariant=self._invariant)
        return super().gated(x, kind)

    def grouped(self, x: Tensor, groups: Groups, gate: Gate | None) -> Tensor:
        if self._stays_narrow(groups, gate):
            return grouped_widening_linear(x, groups, self._weights, None, gate, invariant=self._invariant)
        return DenseMatrix(widen_matrix(self._weights)).grouped(x, groups, gate)

    def grouped_with_bias(self, x: Tensor, groups: Groups, bias: Tensor, gate: PairedGate | None) -> Tensor:
        if self._stays_narrow(groups, gate):
            return grouped_widening_linear(x, groups, self._weights, bias.flatten(), gate, invariant=self._invariant)
        return super().grouped_with_bias(x, groups, bias, gate)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._weights if isinstance(part, Tensor))

    def outputs(self, span: slice) -> Matrix:
        wanted = range(len(self.weight))[span]
        rows = slice(wanted.start, wanted.stop)
        if wanted.start % SCALE_ROWS:
            weights = self._select(rows, (wanted.start + self._padded(len(wanted))).clamp(max=wanted.stop - 1))
            torch.cuda.synchronize()
        else:
            weights = self._select(rows, slice(wanted.start, wanted.stop + -wanted.stop % SCALE_ROWS))
        part = NarrowCudaMatrix(
            weights, in_fp8=self._in_fp8 and wanted.start % _FP8_MULTIPLE == 0, invariant=self._invariant
        )
        part.bias, part.summed_over = None if self.bias is None else self.bias[span], self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        return widen_matrix(self._select(indices, F.pad(indices, (0, -len(indices) % SCALE_ROWS))))

    def _stays_narrow(self, groups: Groups, gate: Gate | PairedGate | None) -> bool:
        return self._narrow_rows > 0 and len(self.weight) // groups.experts % (SCALE_ROWS * (2 if gate else 1)) == 0

    def _padded(self, count: int) -> Tensor:
        return torch.arange(count + -count % SCALE_ROWS, device=self.weight.device)

    def _select(self, rows: slice | Tensor, padded: slice | Tensor) -> NarrowWeights:
        code, codes, scales, zeros, row_scales = self._weights
        zeros = None if zeros is None else zeros[:, padded]
        return NarrowWeights(code, codes[rows], scales[:, padded], zeros, row_scales[rows])


def cuda_matrix(quantised: Quantised, dtype: torch.dtype, *, invariant: bool = False) -> Matrix:
    codes, scales = arrange(quantised.codes.view(torch.uint8), quantised.bits), quantised.scales.float()
    # With a row's size taken out, its scales fit float16. A power of two leaves their digits as they are.
    by_row = scales.shape[1] == 1
    row_scales = scales[:, 0] if by_row else torch.exp2(torch.frexp(scales.abs().amax(1)).exponent.float())
    scales = torch.ones_like(scales) if by_row else scales / row_scales[:, None]

    def by_group(values: Tensor) -> Tensor:
        return F.pad(values.t().to(dtype), (0, -len(values) % SCALE_ROWS)).clone(memory_format=torch.contiguous_format)

    code = CODES.index(quantised.code)
    zeros = None if quantised.zeros is None else by_group(quantised.zeros)
    weights = NarrowWeights(code, codes.contiguous(), by_group(scales), zeros, row_scales.contiguous())
    torch.cuda.synchronize()
    # On most GPUs torch's product with a scale for each row gives garbage in float16, and no error (pytorch#187569).
    has_fp8 = dtype == torch.bfloat16 and torch.cuda.get_device_capability(codes.device) >= _FP8_CAPABILITY
    in_fp8 = quantised.is_fp8 and quantised.rounds_inputs and by_row and has_fp8
    return NarrowCudaMatrix(weights, in_fp8=in_fp8, invariant=invariant)
