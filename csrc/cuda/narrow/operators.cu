// The front ends of the operators for quantised weights. As in library.cu, there is no device code here.
#ifndef __CUDA_ARCH__

#include <torch/csrc/stable/accelerator.h>

#include "common/expert_operators.h"
#include "cuda/narrow/checks.h"

namespace pinion::cuda {

using torch::stable::accelerator::DeviceGuard;

static Tensor multiply_into_new(const Checker& check, const Tensor& x, int64_t rows, WideningArgs a,
                                int64_t activation) {
  check.require(activation >= -1 && activation <= static_cast<int>(Activation::GeluTanh),
                "there is no activation number ", activation);
  a.gated = activation >= 0, a.activation = static_cast<Activation>(activation);
  check.require(!a.gated || a.matrix.outputs % (2 * kScaleRows) == 0, "a gated matrix's outputs must be a multiple of ",
                2 * kScaleRows);
  a.outputs = a.matrix.outputs / (a.gated ? 2 : 1);
  Tensor out = allocate(x, {rows, a.outputs});
  a.out = out.data_ptr();
  const DeviceGuard guard(x.get_device_index());
  if (out.numel() > 0 && a.tile_count > 0) widening_linear(current_queue(x.get_device_index()), a);
  return out;
}

static Tensor run_widening_linear(const Tensor& x, int64_t code, const Tensor& codes, const Tensor& scales,
                                  const OptionalTensor& zeros, const Tensor& row_scales, const OptionalTensor& bias,
                                  int64_t activation, bool invariant) {
  const Checker check("widening_linear", x);
  WideningArgs a{check.dtype()};
  a.matrix = narrow_matrix(check, code, codes, scales, zeros, row_scales);
  a.x = narrow_rows(check, x, a.matrix.inputs);
  a.bias = check.optional_vector("bias", bias, a.matrix.outputs);
  a.rows = x.size(0), a.invariant = invariant;
  return multiply_into_new(check, x, a.rows, a, activation);
}

static Tensor run_grouped_widening_linear(const Tensor& x, const OptionalTensor& sources, const Tensor& tiles,
                                          int64_t experts, int64_t tile_rows, int64_t code, const Tensor& codes,
                                          const Tensor& scales, const OptionalTensor& zeros, const Tensor& row_scales,
                                          const OptionalTensor& bias, int64_t activation, double limit, double alpha,
                                          bool invariant) {
  const Checker check("grouped_widening_linear", x);
  WideningArgs a{check.dtype()};
  a.matrix = narrow_matrix(check, code, codes, scales, zeros, row_scales);
  a.x = narrow_rows(check, x, a.matrix.inputs);
  check.require(experts > 0 && experts <= kMaxExperts && a.matrix.outputs % (experts * kScaleRows) == 0, "each of the ",
                experts, " experts must have a multiple of ", kScaleRows, " outputs");
  check.require(tile_rows > 0 && tile_rows <= INT_MAX / 2, "a tile cannot have ", tile_rows, " rows");
  a.bias = check.optional_vector("bias", bias, a.matrix.outputs);
  a.matrix.outputs /= experts, a.rows = tile_rows;
  a.tiles = expert_tiles(check, tiles), a.tile_count = tiles.size(0);
  if (sources) a.sources = check.indices("sources", *sources, {kAny});
  check.require(alpha == 0 || (alpha > 0 && activation == 0), "alpha must be 0, or above 0 with SiLU");
  a.alpha = alpha, a.limit = limit, a.invariant = invariant;
  return multiply_into_new(check, x, (sources ? *sources : x).size(0), a, activation);
}

static Tensor run_widen_matrix(int64_t code, const Tensor& codes, const Tensor& scales, const OptionalTensor& zeros,
                               const Tensor& row_scales) {
  const Checker check("widen_matrix", scales);
  const NarrowMatrix m = narrow_matrix(check, code, codes, scales, zeros, row_scales);
  Tensor out = allocate(scales, {m.outputs, m.inputs});
  const DeviceGuard guard(out.get_device_index());
  if (m.outputs > 0) widen_matrix(current_queue(out.get_device_index()), check.dtype(), m, out.data_ptr());
  return out;
}

static void run_round_to_fp8(const Tensor& x, const Tensor& codes, const Tensor& scales) {
  const Checker check("round_to_fp8", x);
  const Rows rows = narrow_rows(check, x, kAny);
  const int64_t count = x.size(0), size = x.size(1);
  auto* bytes = static_cast<uint8_t*>(check.data("codes", codes, {count, size}, ScalarType::Float8_e4m3fn, 0));
  auto* floats = static_cast<float*>(check.data("scales", scales, {count, 1}, ScalarType::Float, 0));
  check.require(size % 16 == 0 && aligned(bytes), "the rows of codes must begin on 16-byte boundaries");
  const DeviceGuard guard(x.get_device_index());
  if (count > 0) round_to_fp8(current_queue(x.get_device_index()), check.dtype(), rows, count, size, bytes, floats);
}

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def(
      "widening_linear(Tensor x, int code, Tensor codes, Tensor scales, Tensor? zeros, Tensor row_scales, "
      "Tensor? bias, int activation, bool invariant) -> Tensor");
  library.def(
      "grouped_widening_linear(Tensor x, Tensor? sources, Tensor tiles, int experts, int tile_rows, int code, "
      "Tensor codes, Tensor scales, Tensor? zeros, Tensor row_scales, Tensor? bias, int activation, float limit, "
      "float alpha, bool invariant) -> Tensor");
  library.def("widen_matrix(int code, Tensor codes, Tensor scales, Tensor? zeros, Tensor row_scales) -> Tensor");
  library.def("round_to_fp8(Tensor x, Tensor(a!) codes, Tensor(b!) scales) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CUDA, library) {
  library.impl("widening_linear", TORCH_BOX(&run_widening_linear));
  library.impl("grouped_widening_linear", TORCH_BOX(&run_grouped_widening_linear));
  library.impl("widen_matrix", TORCH_BOX(&run_widen_matrix));
  library.impl("round_to_fp8", TORCH_BOX(&run_round_to_fp8));
}

}  // namespace pinion::cuda

#endif
