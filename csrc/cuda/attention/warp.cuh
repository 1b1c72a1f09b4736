// One warp's attention with mma.sync, which every architecture from 8.0 on has.
#pragma once

#include "cuda/attention/shared_tile.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/mma.cuh"

namespace pinion::cuda {

// Registers hold 256 output columns at most, so wider heads take several blocks, which each repeat the scores.
__host__ __device__ constexpr int output_columns(int head_size) { return head_size < 256 ? head_size : 256; }

// The sums of a column and the next, in one row.
struct Pair {
  int column;
  float2 sums;
};

// Takes `kStrips` strips of 16 rows through the keys, `kKeys` at a time.
template <class T, int kHeadSize, int kStrips, int kKeys>
struct WarpAttention {
  static constexpr int kColumns = output_columns(kHeadSize);
  using Keys = SharedTile<kKeys, kHeadSize>;
  using Values = SharedTile<kKeys, kColumns>;

  Softmax softmax[kStrips];
  Accumulator<kKeys> scores[kStrips];
  Accumulator<kColumns> sums[kStrips] = {};

  template <class Queries>
  __device__ __forceinline__ void score(const Queries& queries, int first_row, const Keys& keys) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kStrips * kKeys / 2; ++i) scores[i / (kKeys / 2)][i % (kKeys / 2) / 4][i % 4] = 0;
#pragma unroll
    for (int d = 0; d < kHeadSize / 16; ++d) {
      uint32_t q[kStrips][4], k[4];
      const int panel = d / 4, chunk = d % 4 * 2;
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        const uint32_t address = queries.chunk(first_row + lane % 16, chunk + lane / 16);
        load_matrices(q[s], address + panel * Queries::kPanelBytes + s * 16 * 128);
      }
#pragma unroll
      for (int j = 0; j < kKeys / 16; ++j) {
        const uint32_t address = keys.chunk(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
        load_matrices(k, address + panel * Keys::kPanelBytes + j * 16 * 128);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(scores[s][2 * j], q[s], k[0], k[1]);
          mma<T>(scores[s][2 * j + 1], q[s], k[2], k[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void weigh(const AttentionArgs& a, int key, bool masked) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      softmax[s].weigh(scores[s], a, key, masked);
      softmax[s].rescale(sums[s]);
    }
  }

  __device__ __forceinline__ void add(const Values& values) {
    const int lane = threadIdx.x % 32;
    Operand<kKeys> weights[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) to_operand<T>(scores[s], weights[s]);
#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) {
#pragma unroll
      for (int d = 0; d < kColumns / 16; ++d) {
        uint32_t v[4];
        const uint32_t address = values.chunk(lane % 16, d % 4 * 2 + lane / 16);
        load_transposed(v, address + d / 4 * Values::kPanelBytes + j * 16 * 128);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(sums[s][2 * d], weights[s][j], v[0], v[1]);
          mma<T>(sums[s][2 * d + 1], weights[s][j], v[2], v[3]);
        }
      }
    }
  }

  // This thread's part of group `g` of the first strip.
  __device__ __forceinline__ Pair pair(int g, int half, int) const {
    return {int(g * 8 + threadIdx.x % 4 * 2), {sums[0][g][2 * half], sums[0][g][2 * half + 1]}};
  }
};

}  // namespace pinion::cuda
