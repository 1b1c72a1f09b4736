// Tiles of keys or values that Hopper's copy engine (TMA) fills from the cache, a run at a time.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/attention/rows.cuh"
#include "cuda/barriers.cuh"
#include "cuda/tensor_map.cuh"

namespace pinion::cuda {

// Describes a cache as [block, eights of rows, panel of 64 columns, row, column], so that one copy brings a head's run.
inline CUtensorMap map_cache(const AttentionArgs& a, const Rows& cache) {
  const uint32_t panels = a.head_size / 64;
  const uint64_t pitch = 2 * a.kv_heads * a.head_size, blocks = llmax(a.cache.blocks, 1);
  const uint64_t sizes[] = {64, 8, pitch / 128, uint64_t{1} << (a.cache.block_shift - 3), blocks};
  const uint64_t strides[] = {pitch, 128, 8 * pitch, uint64_t(2 * cache.stride)};
  return map_tensor(cache.data, sizes, strides, {64, 8, panels, kRun / 8, 1}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// Swizzled like a SharedTile, but each 8 rows have their panels together.
template <int kRows, int kColumns>
struct BulkTile {
  static constexpr int kPanels = kColumns / 64, kPanelBytes = 1024, kEightRowsBytes = kPanels * kPanelBytes;
  static constexpr int kBytes = kRows * kColumns * 2;
  static constexpr int kNoBlock = -1;  // It lies outside the cache, which gives zeros and reads nothing.
  uint32_t base;

  // Fills the `run`th run from the one at `key`, and counts its bytes at `landed`. `to_both` does that in both blocks
  // of a cluster.
  __device__ void load_run(int run, const CUtensorMap& map, const AttentionArgs& a, int kv_head, int block, int key,
                           Barrier landed, bool to_both) const {
#define PINION_BULK_COPY(KIND, MASK)                                                                             \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" KIND                \
               " [%0], [%1, {0, 0, %2, %3, %4}], [%5]" MASK ";" ::"r"(base + run * kRun / 8 * kEightRowsBytes),  \
               "l"(&map), "r"(kv_head * kPanels), "r"((key & ((1 << a.cache.block_shift) - 1)) / 8), "r"(block), \
               "r"(landed.address), "h"(uint16_t{3})                                                             \
               : "memory")
    if (to_both) {
      PINION_BULK_COPY(".multicast::cluster", ", %6");
    } else {
      PINION_BULK_COPY("", "");
    }
#undef PINION_BULK_COPY
  }

  // By a whole warp.
  __device__ void clear_rows(int first, int end) const {
    constexpr int kChunks = kColumns / 8;
#pragma unroll 1
    for (int i = first * kChunks + threadIdx.x % 32; i < end * kChunks; i += 32) {
      const uint32_t r = i / kChunks, chunk = i % kChunks;
      const uint32_t to = base + r / 8 * kEightRowsBytes + chunk / 8 * kPanelBytes + r % 8 * 128 + chunk % 8 * 16;
      store_shared(to, {});
    }
  }
};

}  // namespace pinion::cuda
