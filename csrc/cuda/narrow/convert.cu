// Conversions that let torch's own products, the fastest for many rows, work with quantised weights.
#include "cuda/narrow/codes.cuh"

namespace pinion::cuda {

constexpr int kConvertThreads = 256;
constexpr float kFp4Bias = 0x1p126f;  // Like kFp8Bias.

// A block takes a row.
template <class T, Code kCode>
__global__ void __launch_bounds__(kConvertThreads) widen_matrix_kernel(const NarrowMatrix m, Pack<T, 8>* out) {
  constexpr int kPacksInChunk = has_4_bits(kCode) ? 4 : 2;
  join_queue();
  const int packs = m.inputs / 8;
  const int64_t first = int64_t{blockIdx.x} * packs;
  const float row_scale = m.row_scales[blockIdx.x];
#pragma unroll 2
  for (int pack = threadIdx.x; pack < packs; pack += kConvertThreads) {
    const uint4 chunk = __ldg(reinterpret_cast<const uint4*>(m.codes) + (first + pack) / kPacksInChunk);
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    const int64_t group = unsigned(pack) / unsigned(m.group / 8) * m.scale_stride + blockIdx.x;
    const float scale = widen(static_cast<const T*>(m.scales)[group]) * row_scale;
    const float zero = m.zeros ? widen(static_cast<const T*>(m.zeros)[group]) : kCode == Code::Int4 ? 8 : 128;
    out[first + pack] = Pack<T, 8>::of([&](int i) {
      const uint32_t code = has_4_bits(kCode) ? words[i / 2] >> (pack % 4 * 4 + i % 2 * 16) & 15
                                              : words[i / 2] >> (pack % 2 * 16 + i % 2 * 8) & 255;
      if (!is_float(kCode)) return (float(code) - zero) * scale;
      if (kCode == Code::Fp4) return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * kFp4Bias * scale;
      return widen(Fp8(code)) * scale;
    });
  }
}

void widen_matrix(const Queue& queue, DType dtype, const NarrowMatrix& m, void* out) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    with_code(m.code, [&](auto code) {
      launch<widen_matrix_kernel<T, decltype(code)::value>>(queue, m.outputs, kConvertThreads, m,
                                                            static_cast<Pack<T, 8>*>(out));
    });
  });
}

// A block takes a row. As integers, NaN is the largest magnitude, so it reaches the scale and through that every
// output.
template <class T>
__global__ void __launch_bounds__(kConvertThreads)
    round_to_fp8_kernel(const Rows rows, int packs, uint4* codes, float* scales) {
  __shared__ uint32_t warp_largest[kConvertThreads / 32];
  join_queue();
  const Pack<T, 8>* x = packed_row<Pack<T, 8>>(rows, blockIdx.x);
  uint32_t largest = 0;
#pragma unroll 4
  for (int pack = threadIdx.x; pack < packs; pack += kConvertThreads) {
    const Pack<T, 8> values = x[pack];
    for (int i = 0; i < 8; ++i) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffff);
  }
  warp_largest[threadIdx.x / 32] = __reduce_max_sync(kWholeWarp, largest);
  __syncthreads();
  largest = __reduce_max_sync(kWholeWarp, warp_largest[threadIdx.x % (kConvertThreads / 32)]);
  const float scale = __uint_as_float(max(largest, __float_as_uint(1e-20f))) / kLargestFp8, inverse = 1 / scale;
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
#pragma unroll 2
  for (int chunk = threadIdx.x; chunk < packs / 2; chunk += kConvertThreads) {
    const Pack<T, 8> values[] = {x[2 * chunk], x[2 * chunk + 1]};
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i % 8 / 2] |= to_fp8(values[i / 8][i % 8] * inverse) << (i / 8 * 16 + i % 2 * 8);
    codes[int64_t{blockIdx.x} * packs / 2 + chunk] = {words[0], words[1], words[2], words[3]};
  }
}

void round_to_fp8(const Queue& queue, DType dtype, Rows x, int rows, int size, uint8_t* codes, float* scales) {
  with_16_bit_type(dtype, [&](auto type) {
    launch<round_to_fp8_kernel<decltype(type)>>(queue, rows, kConvertThreads, x, size / 8,
                                                reinterpret_cast<uint4*>(codes), scales);
  });
}

}  // namespace pinion::cuda
