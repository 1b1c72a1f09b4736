// The entry points of the kernels for quantised weights.
#pragma once

#include "common/experts.h"
#include "cuda/kernels.h"

namespace pinion::cuda {

// In the order of CODES in engine/native/cuda_narrow.py. Fp8 is E4M3, and Fp4 is E2M1.
enum class Code { Int4, Int8, Fp8, Fp4 };

__host__ __device__ constexpr bool has_4_bits(Code code) { return code == Code::Int4 || code == Code::Fp4; }
__host__ __device__ constexpr bool is_float(Code code) { return code == Code::Fp8 || code == Code::Fp4; }

constexpr int kUnit = 32;      // The inputs, and those of a group, are multiples of this.
constexpr int kScaleRows = 8;  // The scales of this many outputs are copied at once.

// weight[n, k] = (codes[n, k] - zeros[k / group, n]) * scales[k / group, n] * row_scales[n].
//
// `scales` lie from -1 to 1, and like `zeros` have the call's type. Without `zeros`, integers are centred on half their
// range. Each 16 bytes of a row are in the order that mma wants: word w holds inputs 2w and 2w + 1 of every 8. With 8
// bits each such pair fills half of the word. With 4 bits the low half has the even inputs, and the high half the odd.
struct NarrowMatrix {
  Code code;
  const uint8_t* codes;
  const void *scales, *zeros;
  const float* row_scales;
  int64_t scale_stride;
  int outputs, inputs, group;
};

// As ProductArgs. `outputs` is half of the matrix's when `gated`. With `tiles`, of at most `rows` places each, the
// product is grouped: `matrix` and `bias` describe the first expert, and the others lie below it. `sources` is as in
// Grouping, and `limit` as in GroupedArgs. An `alpha` above 0 asks for PairedGate of engine/native/experts.py.
struct WideningArgs {
  DType dtype;
  void* out;
  Rows x;
  NarrowMatrix matrix;
  const void* bias;
  int rows, outputs;
  bool gated;
  Activation activation;
  bool invariant;
  const ExpertTile* tiles;
  const int32_t* sources;
  float alpha, limit = __builtin_inff();
  int tile_count = 1;
};

void widening_linear(const Queue&, const WideningArgs&);
void widen_matrix(const Queue&, DType, const NarrowMatrix&, void* out);
void round_to_fp8(const Queue&, DType, Rows x, int rows, int size, uint8_t* codes, float* scales);

}  // namespace pinion::cuda
