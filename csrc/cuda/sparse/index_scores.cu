// An indexer's scores. A warp keeps one row's queries in registers and streams keys past them, straight from global
// memory. A block's warps take adjacent rows, which mostly want the same keys and so meet in the L1 cache.
#include <cmath>

#include "cuda/mma.cuh"
#include "cuda/sparse/kernels.h"

namespace pinion::cuda {

constexpr int kIndexWarps = 4, kBlockColumns = 512;

template <class T>
__global__ void __launch_bounds__(kIndexWarps * 32, 3) index_scores_kernel(const IndexArgs a) {
  constexpr int kHeadGroups = kMaxIndexHeads / 8, kRuns = kMaxIndexSize / 32;
  const int64_t r = blockIdx.x * kIndexWarps + threadIdx.x / 32;
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  join_queue();
  if (r >= a.rows) return;

  // A sum does not mind the order of its terms, so both operands take 16 adjacent bytes a thread.
  const auto load = [&](const uint16_t* vector, int run) {
    return 32 * run < a.size ? reinterpret_cast<const uint4*>(vector)[4 * run + member] : uint4{};
  };
  uint4 queries[kHeadGroups][kRuns];
  float weights[kHeadGroups][2];
#pragma unroll
  for (int g = 0; g < kHeadGroups; ++g) {
    const uint16_t* query = row<uint16_t>(a.queries, r) + min(8 * g + quad, a.heads - 1) * a.size;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) queries[g][run] = load(query, run);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = 8 * g + 2 * member + i;
      weights[g][i] = head < a.heads ? widen(row<T>(a.weights, r)[head]) : 0;
    }
  }

  const int32_t* table = a.table + a.sequences[r * a.sequence_stride] * a.table_stride;
  const int visible = a.visible[r];
  for (int first = blockIdx.y * kBlockColumns; first < a.columns; first += gridDim.y * kBlockColumns) {
    const int end = min(first + kBlockColumns, a.columns);
    const auto slot_of = [&](int column) {
      if (column >= end) return -1;
      int entry = column;
      if (a.candidates) entry = a.candidates[r * a.candidate_count + column / a.block] * a.block + column % a.block;
      if (entry < 0 || entry >= visible) return -1;
      return table[entry >> a.keys.shift] << a.keys.shift | (entry & ((1 << a.keys.shift) - 1));
    };
    // Of each 32 columns, a thread finds and writes one.
    int column = first + 8 * member + quad, coming = slot_of(column);
#pragma unroll 1
    for (int start = first; start < end; start += 32, column += 32) {
      const int slot = coming;
      coming = slot_of(column + 32);
      float score = 0;
      if (__any_sync(kWholeWarp, slot >= 0)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint16_t* lower = a.keys.at(max(0, __shfl_sync(kWholeWarp, slot, 2 * half, 4)));
          const uint16_t* upper = a.keys.at(max(0, __shfl_sync(kWholeWarp, slot, 2 * half + 1, 4)));
          float products[kHeadGroups][4] = {};
#pragma unroll
          for (int run = 0; run < kRuns; ++run) {
            const uint4 low = load(lower, run), high = load(upper, run);
#pragma unroll
            for (int g = 0; g < kHeadGroups; ++g) {
              mma<T>(products[g], {low.x, high.x, low.y, high.y}, queries[g][run].x, queries[g][run].y);
              mma<T>(products[g], {low.z, high.z, low.w, high.w}, queries[g][run].z, queries[g][run].w);
            }
          }
#pragma unroll
          for (int key = 0; key < 2; ++key) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < 2 * kHeadGroups; ++i) {
              sum += weights[i / 2][i % 2] * fmaxf(products[i / 2][2 * key + i % 2], 0);
            }
            sum += __shfl_xor_sync(kWholeWarp, sum, 1);
            sum += __shfl_xor_sync(kWholeWarp, sum, 2);
            if (member == 2 * half + key) score = sum;
          }
        }
      }
      if (column < end) a.out[r * a.columns + column] = slot >= 0 ? score : -INFINITY;
    }
  }
}

void index_scores(const Queue& queue, const IndexArgs& a) {
  with_16_bit_type(a.dtype, [&](auto type) {
    const dim3 grid(divide_up(a.rows, kIndexWarps), min(divide_up(a.columns, kBlockColumns), 65535));
    launch<index_scores_kernel<decltype(type)>>(queue, grid, kIndexWarps * 32, a);
  });
}

}  // namespace pinion::cuda
