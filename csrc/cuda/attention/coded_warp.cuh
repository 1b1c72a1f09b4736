// A decoding warp's attention over an FP8 cache. Codes stay narrow in shared memory, and are widened in registers.
#pragma once

#include "cuda/attention/warp.cuh"

namespace pinion::cuda {

// Takes two runs of keys at a time, in the room that one 16-bit run takes: each row of a tile holds a key of the first
// run and then one of the second.
//
// ldmatrix moves pairs of bytes, so a thread gets four neighbouring codes of a key where the product wants two and
// two. That only reorders the columns of each 16, which the queries follow going in and the sums coming out.
template <class T, int kHeadSize>
struct CodedWarp : WarpAttention<T, kHeadSize, 1, 2 * kRun> {
  static constexpr int kColumns = output_columns(kHeadSize);
  using Keys = SharedTile<kRun, kHeadSize>;
  using Values = SharedTile<kRun, kColumns>;

  const T *key_scales, *value_scales;
  int last_scales;  // Where a head's last 16 begin. Any columns after them are padding.

  __device__ void start(const AttentionArgs& a, int kv_head) {
    key_scales = coding<T>(a, kKeyScales, kv_head), value_scales = coding<T>(a, kValueScales, kv_head);
    last_scales = a.head_size - 16;
  }

  template <class Queries>
  __device__ __forceinline__ void score(const Queries& queries, int, const Keys& keys) {
    const int lane = threadIdx.x % 32;
    auto& scores = this->scores[0];
#pragma unroll
    for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
    for (int d = 0; d < kHeadSize / 16; ++d) {
      const uint32_t address = queries.chunk(lane / 4, 2 * d + lane % 4 / 2) + lane % 2 * 8;
      const uint2 upper = load_shared_pair(address), lower = load_shared_pair(address + 8 * 128);
      const uint32_t q[4] = {upper.x, lower.x, upper.y, lower.y};
      const uint2 scales = __ldg(reinterpret_cast<const uint2*>(key_scales + min(16 * d, last_scales)) + lane % 4);
      const uint32_t first = fp8_factors<T>(scales.x), second = fp8_factors<T>(scales.y);
      uint32_t k[4];
      load_matrices(k, keys.chunk(lane % 16, lane / 16 * (kHeadSize / 16) + d));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        mma<T>(scores[j], q, widen_fp8<T>(k[j], 0, 1, first), widen_fp8<T>(k[j], 2, 3, second));
    }
  }

  // Of each 16 columns, the even ones are summed in the first group of 8 and the odd ones in the second, unscaled.
  __device__ __forceinline__ void add(const Values& values) {
    const int lane = threadIdx.x % 32;
    constexpr uint32_t kUnit = Pairs<T>::power_of_two(Pairs<T>::kBias - 7);
    Operand<2 * kRun> weights;
    to_operand<T>(this->scores[0], weights);
#pragma unroll
    for (int d = 0; d < kColumns / 16; ++d) {
      uint32_t v[4];
      load_transposed(v, values.chunk(lane % 16, lane / 16 * (kColumns / 16) + d));
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        auto* sums = this->sums[0] + 2 * d;
        mma<T>(sums[0], weights[j / 2], widen_fp8<T>(v[j], 0, 2, kUnit), widen_fp8<T>(v[j + 1], 0, 2, kUnit));
        mma<T>(sums[1], weights[j / 2], widen_fp8<T>(v[j], 1, 3, kUnit), widen_fp8<T>(v[j + 1], 1, 3, kUnit));
      }
    }
  }

  __device__ __forceinline__ Pair pair(int g, int half, int first_column) const {
    const int within = threadIdx.x % 4 * 4 + g % 2 * 2, i = 2 * half + g % 2;
    const T* scales = value_scales + min(first_column + g / 2 * 16, last_scales) + within;
    return {g / 2 * 16 + within,
            {this->sums[0][g & ~1][i] * widen(scales[0]), this->sums[0][g | 1][i] * widen(scales[1])}};
  }
};

}  // namespace pinion::cuda
