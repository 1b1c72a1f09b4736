// Tiles of 16-bit elements in shared memory, and how they are filled.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/attention/rows.cuh"

namespace pinion::cuda {

// Stored as panels of 64 columns, whose 16-byte chunks are permuted by row. That is free of bank conflicts for
// ldmatrix, and is the 128-byte swizzle that wgmma reads. Eight threads copy a row of a panel.
template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kRows * kColumns * 2;
  uint32_t base;

  __device__ uint32_t chunk(int r, int index) const {
    return base + index / 8 * kPanelBytes + r * 128 + ((index ^ r) & 7) * 16;
  }

  template <int kThreads>
  __device__ void load_queries(const AttentionArgs& a, const RowTile& tile, int thread, int first_row = 0) const {
    const int rows = tile.rows - first_row;
#pragma unroll 4
    for (int r = thread / 8; r < kRows; r += kThreads / 8) {
      const uint16_t* from = tile.vector<uint16_t>(a.q, first_row + min(r, rows - 1), a.head_size) + thread % 8 * 8;
      load_row(chunk(r, thread % 8), reinterpret_cast<uint64_t>(from), r < rows, a.head_size, thread);
    }
  }

  // Fills rows from `first` on with the run of keys or values at `key`, in cache block `block`. Rows that the tile
  // does not see become zeros: they may hold NaN, which a weight of 0 would not cancel.
  template <int kThreads>
  __device__ void load_run(int first, const AttentionArgs& a, const Rows& cache, const RowTile& tile, int block,
                           int key, int first_column, int columns, int thread) const {
    const uint32_t pitch = 2 * a.kv_heads * a.head_size, r = thread / 8;
    const uint32_t column = tile.kv_head * a.head_size + first_column + thread % 8 * 8;
    const uint32_t offset = (key & ((1 << a.cache.block_shift) - 1)) * pitch + (r * pitch + 2 * column);
    uint64_t from = reinterpret_cast<uint64_t>(cache.data) + uint32_t(block) * uint64_t(2 * cache.stride) + offset;
    asm("" : "+l"(from));  // Or the compiler takes the sum apart, and redoes it for every copy.
#pragma unroll
    for (int i = 0; i < kRun; i += kThreads / 8) {
      const bool seen = unsigned(key + r + i - tile.first_key) < unsigned(tile.end_key - tile.first_key);
      load_row(chunk(r + i % 8, thread % 8) + (first + i / 8 * 8) * 128, from + i * pitch, seen, columns, thread);
    }
  }

  template <int kThreads>
  __device__ void load_runs(const AttentionArgs& a, const Rows& cache, const RowTile& tile, int key, int first_column,
                            int columns, int thread) const {
    int blocks[kRows / kRun];
#pragma unroll
    for (int i = 0; i < kRows / kRun; ++i) blocks[i] = tile.block_of(key + i * kRun, a.cache);
#pragma unroll
    for (int i = 0; i < kRows / kRun; ++i) {
      load_run<kThreads>(i * kRun, a, cache, tile, blocks[i], key + i * kRun, first_column, columns, thread);
    }
  }

 private:
  __device__ static void load_row(uint32_t to, uint64_t from, bool valid, int columns, int thread) {
#pragma unroll
    for (int panel = 0; panel < kColumns / 64; ++panel) {
      copy_16_bytes(to + panel * kPanelBytes, from + panel * 128, valid && panel * 64 + thread % 8 * 8 < columns);
    }
  }
};

}  // namespace pinion::cuda
