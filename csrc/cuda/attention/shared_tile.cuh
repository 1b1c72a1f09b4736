// Tiles of 16-bit elements in shared memory, and how they are filled.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/attention/rows.cuh"
#include "cuda/fp8.cuh"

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

  // Fills the two halves of the rows with the codes of the two runs from `key` on, which are in `blocks`.
  __device__ void load_coded_runs(const AttentionArgs& a, const Rows& cache, const RowTile& tile, int2 blocks, int key,
                                  int first_column, int lane) const {
    const uint32_t pitch = a.kv_heads * a.head_size, r = lane / 8;
#pragma unroll
    for (int panel = 0; panel < kColumns / 64; ++panel) {
      const uint32_t index = panel * 8 + lane % 8, second = index / (kColumns / 16), own_key = key + second * kRun + r;
      const int column = first_column + index % (kColumns / 16) * 16;
      const uint32_t offset =
          (own_key & ((1 << a.cache.block_shift) - 1)) * pitch + tile.kv_head * a.head_size + column;
      uint64_t from = reinterpret_cast<uint64_t>(row<Fp8>(cache, second ? blocks.y : blocks.x)) + offset;
      asm("" : "+l"(from));
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const bool seen = own_key + i - tile.first_key < unsigned(tile.end_key - tile.first_key);
        copy_16_bytes(chunk(r + i, index), from + i * pitch, seen && column < a.head_size);
      }
    }
  }

  // Like `load_runs` from an FP8 cache, where `block_of` gives a key's block. A thread fetches 16 codes into the first
  // of the two chunks that they will fill. Once they have landed it calls `widen_codes`, with no barrier in between.
  template <int kThreads, class BlockOf>
  __device__ void load_codes(const AttentionArgs& a, const Rows& cache, const RowTile& tile, int key, int first_column,
                             int thread, const BlockOf& block_of) const {
#pragma unroll
    for (int pass = 0; pass < kCodeChunks / kThreads; ++pass) {
      const auto [r, index] = place_of_codes(thread + pass * kThreads);
      const int column = first_column + 8 * index, place = (key + r) & ((1 << a.cache.block_shift) - 1);
      const uint32_t offset = (place * a.kv_heads + tile.kv_head) * a.head_size + column;
      const Fp8* from = row<Fp8>(cache, block_of(key + r)) + offset;
      const bool seen = unsigned(key + r - tile.first_key) < unsigned(tile.end_key - tile.first_key);
      copy_16_bytes(chunk(r, index), reinterpret_cast<uint64_t>(from), seen && column < a.head_size);
    }
  }

  template <int kThreads, class T>
  __device__ void widen_codes(const AttentionArgs& a, const T* scales, int first_column, int thread) const {
    constexpr int kPasses = kCodeChunks / kThreads, kSets = divide_up(kColumns / 8, kThreads);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const T* own = scales + min(first_column + 8 * place_of_codes(thread + set * kThreads).y, a.head_size - 16);
      const Fp8Columns<T> first(own), second(own + 8);
      uint4 codes[kPasses / kSets];
      uint32_t at[kPasses / kSets];
#pragma unroll
      for (int i = 0; i < kPasses / kSets; ++i) {
        const auto [r, index] = place_of_codes(thread + (i * kSets + set) * kThreads);
        codes[i] = load_shared(at[i] = chunk(r, index));
      }
#pragma unroll
      for (int i = 0; i < kPasses / kSets; ++i) {
        store_shared(at[i], first(codes[i].x, codes[i].y)), store_shared(at[i] ^ 16, second(codes[i].z, codes[i].w));
      }
    }
  }

 private:
  static constexpr int kCodeChunks = kRows * kColumns / 16;

  // A row and a chunk. Eight threads take two rows of a panel, which puts them in different banks.
  __device__ static int2 place_of_codes(uint32_t i) {
    constexpr int kPanels = kColumns / 64;
    return {int(i / (8 * kPanels) * 2 + i / 4 % 2), int(i / 8 % kPanels * 8 + i % 4 * 2)};
  }

  __device__ static void load_row(uint32_t to, uint64_t from, bool valid, int columns, int thread) {
#pragma unroll
    for (int panel = 0; panel < kColumns / 64; ++panel) {
      copy_16_bytes(to + panel * kPanelBytes, from + panel * 128, valid && panel * 64 + thread % 8 * 8 < columns);
    }
  }
};

}  // namespace pinion::cuda
