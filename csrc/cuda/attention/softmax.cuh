// The online softmax, over the tensor cores' accumulator layout.
//
// A warp holds 16 rows. Of each 8 columns, a thread has the two from 2 * (lane % 4), in row lane / 4 (elements 0
// and 1) and in the row 8 below (elements 2 and 3).
#pragma once

#include <cfloat>

#include "cuda/attention/rows.cuh"
#include "cuda/mma.cuh"

namespace pinion::cuda {

constexpr float kLog2E = 1.44269504f;

template <int kColumns>
using Accumulator = float[kColumns / 8][4];

// 16 rows as the left operand of a product, 16 columns at a time.
template <int kColumns>
using Operand = uint32_t[kColumns / 16][4];

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T, int kGroups>
__device__ void to_operand(const float (&weights)[kGroups][4], uint32_t (&operand)[kGroups / 2][4]) {
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    operand[i / 4][i % 4] = narrow_pair<T>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
  }
}

template <int kGroups>
__device__ void scale_rows(float (&values)[kGroups][4], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) values[i / 4][i % 4] *= factors[i % 4 / 2];
}

// Merges a row's segment into those before it. Like the next, it leaves the compiler no choice of what to fuse, since
// several kernels must get the same bits from it.
struct SegmentMerge {
  float peak, of_earlier, of_later;

  __device__ SegmentMerge(float earlier_peak, float later_peak) {
    peak = fmaxf(earlier_peak, later_peak);
    of_earlier = fast_exp2(earlier_peak - peak), of_later = fast_exp2(later_peak - peak);
  }

  __device__ float operator()(float earlier, float later) const {
    return fmaf(earlier, of_earlier, __fmul_rn(later, of_later));
  }
};

// What turns a row's sums into its result.
__device__ inline float normaliser(const AttentionArgs& a, int head, float peak, float total) {
  if (a.sinks) total = __fadd_rn(total, fast_exp2(fmaf(a.sinks[head], kLog2E, -peak)));
  return total == 0 ? 0 : __fdividef(1, total);
}

struct Softmax {
  int positions[2];
  // In powers of two. Finite, so that a row whose window has not begun yet gets weights of 0 and not NaN.
  float peaks[2] = {-FLT_MAX, -FLT_MAX};
  float totals[2] = {};  // Of this thread's columns alone, until `finish`.
  float decays[2];       // By how much the last `weigh` shrank what came before it.

  __device__ void start(const RowTile& tile, int first_row) {
    for (int half = 0; half < 2; ++half) positions[half] = tile.position(first_row + threadIdx.x % 32 / 4 + 8 * half);
  }

  // Turns the products with the keys from `key` on into weights.
  template <int kGroups>
  __device__ __forceinline__ void weigh(float (&scores)[kGroups][4], const AttentionArgs& a, int key, bool masked) {
    float scale = a.scale * kLog2E;
    if (a.soft_cap > 0) {
      // tanh.approx would be wrong by up to cap / 2048, which is more than float16 hides.
      const float inner = __fdividef(2 * scale, a.soft_cap);
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        scores[i / 4][i % 4] = 1 - __fdividef(2, fast_exp2(scores[i / 4][i % 4] * inner) + 1);
      }
      scale = a.soft_cap * kLog2E;
    }
    if (masked) {
      const int first = key + threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        const unsigned distance = positions[i % 4 / 2] - first - (i / 4 * 8 + i % 2);
        if (distance >= unsigned(a.window)) scores[i / 4][i % 4] = -INFINITY;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(scores[0][2 * half], scores[0][2 * half + 1]);
#pragma unroll
      for (int g = 1; g < kGroups; ++g) peak = fmaxf(peak, fmaxf(scores[g][2 * half], scores[g][2 * half + 1]));
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 2));
      peak = fmaxf(peak * scale, peaks[half]);
      decays[half] = fast_exp2(peaks[half] - peak);
      peaks[half] = peak;
      totals[half] *= decays[half];
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      float& score = scores[i / 4][i % 4];
      score = fast_exp2(fmaf(score, scale, -peaks[i % 4 / 2]));
      totals[i % 4 / 2] += score;
    }
  }

  // Brings earlier sums to the new peaks. Far into a long context, few steps have any.
  template <int kGroups>
  __device__ __forceinline__ void rescale(float (&sums)[kGroups][4]) const {
    if (__any_sync(kWholeWarp, decays[0] != 1 || decays[1] != 1)) scale_rows(sums, decays);
  }

  __device__ void finish() {
    for (float& total : totals) {
      total += __shfl_xor_sync(kWholeWarp, total, 1);
      total += __shfl_xor_sync(kWholeWarp, total, 2);
    }
  }

  // Writes the 16 rows from `first_row` on, or their records if they have more keys than the tile's.
  template <class T, int kGroups>
  __device__ __forceinline__ void write(float (&sums)[kGroups][4], const AttentionArgs& a, const RowTile& tile,
                                        int first_row, int first_column) {
    finish();
    const bool follows = a.segments.records && tile.first_key > 0, has_slots = a.segments.slots > 1;
    const int first = first_column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int r = first_row + threadIdx.x % 32 / 4 + 8 * half, token = tile.first_token + tile.token(r);
      if (tile.members || tile.goes_on || follows) {
        float* const record = r >= tile.rows ? nullptr
                              : tile.members
                                  ? prefix_record(a, line(a, kRecord)[token], tile.head(r))
                                  : segment_record(a, token, tile.head(r), has_slots ? tile.first_key / kSegment : 0);
        // Each block of a wide head has its own copy.
        float2* const statistics = reinterpret_cast<float2*>(record + a.head_size) + (first_column > 0);
        const auto each_pair = [&](const auto& body) {
#pragma unroll
          for (int g = 0; g < kGroups; ++g) {
            if (first + 8 * g >= a.head_size) continue;
            body(*reinterpret_cast<float2*>(record + first + 8 * g), sums[g][2 * half], sums[g][2 * half + 1]);
          }
        };
        if (record && follows && !has_slots) {
          const float2 earlier = *statistics;
          const SegmentMerge merge(earlier.x, peaks[half]);
          peaks[half] = merge.peak, totals[half] = merge(earlier.y, totals[half]);
          each_pair([&](float2 kept, float& x, float& y) { x = merge(kept.x, x), y = merge(kept.y, y); });
        }
        __syncwarp();
        if (tile.members || tile.goes_on || has_slots) {
          if (record && first == first_column) *statistics = {peaks[half], totals[half]};
          if (record) each_pair([](float2& kept, float x, float y) { kept = {x, y}; });
          __syncwarp();
          continue;
        }
      }
      const float inverse = normaliser(a, tile.head(r), peaks[half], totals[half]);
      T* out = tile.vector<T>(a.out, r, a.head_size);
#pragma unroll
      for (int g = 0; g < kGroups; g += 4) {
        const auto pair = [&](int i) {
          return narrow_pair<T>(sums[g + i][2 * half] * inverse, sums[g + i][2 * half + 1] * inverse);
        };
        const uint4 chunk = transpose_in_quad({pair(0), pair(1), pair(2), pair(3)});
        const int column = first_column + (g + threadIdx.x % 4) * 8;
        if (r < tile.rows && column < a.head_size) *reinterpret_cast<uint4*>(out + column) = chunk;
      }
    }
  }
};

}  // namespace pinion::cuda
