// Checks of the arguments that operators on quantised weights have in common.
#pragma once

#include "common/operators.h"
#include "cuda/narrow/kernels.h"

namespace pinion::cuda {

inline bool aligned(const void* data, int64_t stride = 0) {
  return (reinterpret_cast<uintptr_t>(data) | 2 * stride) % 16 == 0;
}

inline Rows narrow_rows(const Checker& check, const Tensor& x, int64_t size) {
  const Rows rows = check.rows("x", x, {kAny, size});
  check.require(check.dtype() != DType::Float32, "the dtype must be float16 or bfloat16");
  check.require(aligned(rows.data, rows.stride), "the rows of x must begin on 16-byte boundaries");
  check.require(rows.stride <= INT_MAX, "the rows of x must be under 2^31 elements apart");
  return rows;
}

inline NarrowMatrix narrow_matrix(const Checker& check, int64_t code, const Tensor& codes, const Tensor& scales,
                                  const OptionalTensor& zeros, const Tensor& row_scales) {
  check.require(code >= 0 && code <= static_cast<int>(Code::Fp4), "there is no code number ", code);
  NarrowMatrix m{static_cast<Code>(code)};
  m.codes = static_cast<const uint8_t*>(check.data("codes", codes, {kAny, kAny}, ScalarType::Byte, 0));
  m.outputs = codes.size(0), m.inputs = codes.size(1) * (has_4_bits(m.code) ? 2 : 1);
  m.row_scales = static_cast<const float*>(check.data("row_scales", row_scales, {m.outputs}, ScalarType::Float, 0));
  const int64_t padded = (m.outputs + kScaleRows - 1) / kScaleRows * kScaleRows;
  const Rows rows = check.rows("scales", scales, {kAny, padded});
  const int64_t groups = scales.size(0);
  check.require(m.inputs > 0 && groups > 0 && m.inputs % (groups * kUnit) == 0, "the ", m.inputs, " inputs must form ",
                groups, " groups of a multiple of ", kUnit);
  m.scales = rows.data, m.scale_stride = rows.stride, m.group = m.inputs / groups;
  if (zeros) {
    m.zeros = check.rows("zeros", *zeros, {groups, padded}).data;
    check.require(!is_float(m.code), "only integer codes have zeros");
    check.require(zeros->stride(0) == m.scale_stride, "zeros must have the strides of scales");
  }
  check.require(aligned(m.codes) && aligned(m.scales, m.scale_stride) && aligned(m.zeros),
                "the rows of codes, scales and zeros must begin on 16-byte boundaries");
  return m;
}

}  // namespace pinion::cuda
