// The online softmax, over the tensor cores' accumulator layout.
//
// A warp holds 16 rows. Of each 8 columns, a thread has the two from 2 * (lane % 4), in row lane / 4 (elements 0
// and 1) and in the row 8 below (elements 2 and 3).
#pragma once

#include <cfloat>

#include "cuda/attention/rows.cuh"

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

  // Writes the 16 rows from `first_row` on. The four threads of a row swap pairs first, to store 16 bytes each.
  template <class T, int kGroups>
  __device__ __forceinline__ void write(const float (&sums)[kGroups][4], const AttentionArgs& a, const RowTile& tile,
                                        int first_row, int first_column) {
    finish();
    if (tile.members) return write_records(sums, a, tile, first_row, first_column);
    const int quad_lane = threadIdx.x % 4;
    const auto swap = [&](uint32_t& low, uint32_t& high, int step) {
      const bool upper = quad_lane & step;
      const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, step);
      low = upper ? received : low, high = upper ? high : received;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int r = first_row + threadIdx.x % 32 / 4 + 8 * half;
      const float total = totals[half] + (a.sinks ? fast_exp2(a.sinks[tile.head(r)] * kLog2E - peaks[half]) : 0);
      const float inverse = total == 0 ? 0 : __fdividef(1, total);
      T* out = tile.vector<T>(a.out, r, a.head_size);
#pragma unroll
      for (int g = 0; g < kGroups; g += 4) {
        const auto pair = [&](int i) {
          return narrow_pair<T>(sums[g + i][2 * half] * inverse, sums[g + i][2 * half + 1] * inverse);
        };
        uint4 chunk{pair(0), pair(1), pair(2), pair(3)};
        swap(chunk.x, chunk.y, 1), swap(chunk.z, chunk.w, 1), swap(chunk.x, chunk.z, 2), swap(chunk.y, chunk.w, 2);
        const int column = first_column + (g + quad_lane) * 8;
        if (r < tile.rows && column < a.head_size) *reinterpret_cast<uint4*>(out + column) = chunk;
      }
    }
  }

 private:
  template <int kGroups>
  __device__ __forceinline__ void write_records(const float (&sums)[kGroups][4], const AttentionArgs& a,
                                                const RowTile& tile, int first_row, int first_column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int r = first_row + threadIdx.x % 32 / 4 + 8 * half, first = first_column + threadIdx.x % 4 * 2;
      if (r >= tile.rows) continue;
      float* record = prefix_record(a, line(a, kRecord)[tile.first_token + tile.token(r)], tile.head(r));
      if (first == 0) *reinterpret_cast<float2*>(record + a.head_size) = {peaks[half], totals[half]};
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        if (first + 8 * g >= a.head_size) continue;
        *reinterpret_cast<float2*>(record + first + 8 * g) = {sums[g][2 * half], sums[g][2 * half + 1]};
      }
    }
  }
};

}  // namespace pinion::cuda
