// Attention over listed entries. Rows share no list, but all of a row's heads do, so heads are the rows of the
// products.
//
// A block takes 64 heads of one row. A pair of warps takes 16 of them, each warp half of the columns: with queries and
// sums for all 512, it would run out of registers. The two add up their scores through shared memory.
#include "cuda/attention/warp.cuh"
#include "cuda/sparse/kernels.h"

namespace pinion::cuda {

constexpr int kSparseWarps = 8, kBlockHeads = kSparseWarps / 2 * 16, kTileEntries = 32, kWarpColumns = kMaxHeadSize / 2;
using EntryTile = SharedTile<kTileEntries, kMaxHeadSize>;
using PartialScores = float4[kSparseWarps][kTileEntries / 8][32];
constexpr int kSparseSharedBytes = 2 * EntryTile::kBytes + sizeof(PartialScores);
static_assert(kSparseSharedBytes <= kPortableSharedBytes);

template <class T>
__global__ void __launch_bounds__(kSparseWarps * 32, 1) sparse_attention_kernel(const SparseAttentionArgs a) {
  extern __shared__ __align__(128) char memory[];
  auto& partial = *reinterpret_cast<PartialScores*>(memory + 2 * EntryTile::kBytes);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_column = warp % 2 * kWarpColumns;
  const int first_head = blockIdx.y * kBlockHeads + warp / 2 * 16;
  const int near_tiles = divide_up(a.near.count, kTileEntries),
            tiles = near_tiles + divide_up(a.far.count, kTileEntries);
  const auto stage = [&](int tile) { return EntryTile{shared_address(memory) + tile % 2 * EntryTile::kBytes}; };

  // Every warp reads all of a tile's slots, one a lane.
  const auto slot_in = [&](int tile) {
    const bool near = tile < near_tiles;
    const int index = (near ? tile : tile - near_tiles) * kTileEntries + lane,
              count = near ? a.near.count : a.far.count;
    return index < count ? (near ? a.near.slots : a.far.slots)[int64_t{count} * blockIdx.x + index] : -1;
  };
  // Starts the copies, and gives a bit for each entry that is there. The others become zeros.
  const auto fetch = [&](int tile, int slot) {
    const int r = threadIdx.x / 8, own = __shfl_sync(kWholeWarp, slot, r);
    const uint16_t* from = tile < near_tiles ? a.near.entries.at(max(own, 0)) : a.far.entries.at(max(own, 0));
    const uint32_t to = stage(tile).chunk(r, lane % 8);
#pragma unroll
    for (int panel = 0; panel < kMaxHeadSize / 64; ++panel) {
      const int column = panel * 64 + lane % 8 * 8;
      copy_16_bytes(to + panel * EntryTile::kPanelBytes, reinterpret_cast<uint64_t>(from + column),
                    own >= 0 && column < a.size);
    }
    commit_copies();
    return __ballot_sync(kWholeWarp, slot >= 0);
  };
  // This thread's pair in the lower or upper 8 heads and the group of 8 columns, or null.
  const auto pair_at = [&](int upper, int group) {
    const int head = first_head + 8 * upper + lane / 4, column = first_column + 8 * group + lane % 4 * 2;
    T* const pair = row<T>(a.queries, blockIdx.x) + head * a.size + column;
    return head < a.heads && column < a.size ? reinterpret_cast<uint32_t*>(pair) : nullptr;
  };

  join_queue();
  uint32_t coming = fetch(0, slot_in(0));
  int next_slot = slot_in(1);
  Operand<kWarpColumns> queries;
#pragma unroll
  for (int i = 0; i < kWarpColumns / 4; ++i) {
    const uint32_t* pair = pair_at(i % 2, i / 2);
    queries[i / 4][i % 4] = pair ? *pair : 0;
  }
  Softmax softmax;
  for (int upper = 0; upper < 2; ++upper) {
    softmax.peaks[upper] = fmaxf(a.sinks[min(first_head + 8 * upper + lane / 4, a.heads - 1)] * kLog2E, -FLT_MAX);
    softmax.totals[upper] = lane % 4 == 0;
  }
  AttentionArgs scaling{};
  scaling.scale = a.scale;
  Accumulator<kWarpColumns> sums = {};

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    await_copies<0>();
    __syncthreads();
    const uint32_t present = coming;
    if (tile + 1 < tiles) coming = fetch(tile + 1, next_slot);
    next_slot = slot_in(tile + 2);
    if (present == 0 || first_head >= a.heads) continue;

    const EntryTile entries{stage(tile).base + first_column / 64 * EntryTile::kPanelBytes};
    Accumulator<kTileEntries> scores = {};
    uint32_t loaded[4];
#pragma unroll
    for (int d = 0; d < kWarpColumns / 16; ++d) {
      const uint32_t address = entries.chunk(lane / 16 * 8 + lane % 8, d % 4 * 2 + lane / 8 % 2);
#pragma unroll
      for (int j = 0; j < kTileEntries / 16; ++j) {
        load_matrices(loaded, address + d / 4 * EntryTile::kPanelBytes + j * 16 * 128);
        mma<T>(scores[2 * j], queries[d], loaded[0], loaded[1]);
        mma<T>(scores[2 * j + 1], queries[d], loaded[2], loaded[3]);
      }
    }
#pragma unroll
    for (int g = 0; g < kTileEntries / 8; ++g) {
      partial[warp][g][lane] = {scores[g][0], scores[g][1], scores[g][2], scores[g][3]};
    }
    asm volatile("bar.sync %0, 64;" ::"r"(1 + warp / 2) : "memory");
#pragma unroll
    for (int g = 0; g < kTileEntries / 8; ++g) {
      const float4 other = partial[warp ^ 1][g][lane];
      const float rest[] = {other.x, other.y, other.z, other.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[g][i] = present >> (8 * g + lane % 4 * 2 + i % 2) & 1 ? scores[g][i] + rest[i] : -INFINITY;
      }
    }
    softmax.weigh(scores, scaling, 0, false);
    scale_rows(sums, softmax.decays);
    Operand<kTileEntries> weights;
    to_operand<T>(scores, weights);
#pragma unroll
    for (int j = 0; j < kTileEntries / 16; ++j) {
#pragma unroll
      for (int d = 0; d < kWarpColumns / 16; ++d) {
        const uint32_t address = entries.chunk(lane % 16, d % 4 * 2 + lane / 16);
        load_transposed(loaded, address + d / 4 * EntryTile::kPanelBytes + j * 16 * 128);
        mma<T>(sums[2 * d], weights[j], loaded[0], loaded[1]);
        mma<T>(sums[2 * d + 1], weights[j], loaded[2], loaded[3]);
      }
    }
  }

  softmax.finish();
  scale_rows(sums, {1 / softmax.totals[0], 1 / softmax.totals[1]});
#pragma unroll
  for (int i = 0; i < kWarpColumns / 4; ++i) {
    const float* sum = &sums[i / 2][i % 2 * 2];
    if (uint32_t* pair = pair_at(i % 2, i / 2)) *pair = narrow_pair<T>(sum[0], sum[1]);
  }
}

void sparse_attention(const Queue& queue, const SparseAttentionArgs& a) {
  with_16_bit_type(a.dtype, [&](auto type) {
    const dim3 grid(a.rows, divide_up(a.heads, kBlockHeads));
    launch<sparse_attention_kernel<decltype(type)>, kSparseSharedBytes>(queue, grid, kSparseWarps * 32, a);
  });
}

}  // namespace pinion::cuda
