// Flash attention for prefills on any GPU. Values arrive while scores are computed, and the next keys while values
// are added.
#include "cuda/attention/warp.cuh"
#include "cuda/attention/work.cuh"

namespace pinion::cuda {

template <class T, int kHeadSize>
struct Prefill {
  static constexpr int kThreads = 128;
  static constexpr int kStrips = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kRows = kThreads / 32 * kStrips * 16;
  static constexpr int kKeys = kHeadSize <= 256 ? 64 : 16;
  using Warp = WarpAttention<T, kHeadSize, kStrips, kKeys>;
  using Queries = SharedTile<kRows, kHeadSize>;
  static constexpr int kSharedBytes = Queries::kBytes + Warp::Keys::kBytes + Warp::Values::kBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes && kSegment % kKeys == 0);
};

template <class T, int kHeadSize>
__device__ __forceinline__ void attend(const AttentionArgs& a, const RowTile& tile) {
  using Plan = Prefill<T, kHeadSize>;
  using Warp = typename Plan::Warp;
  constexpr int kThreads = Plan::kThreads, kKeys = Plan::kKeys;
  extern __shared__ __align__(128) char shared[];
  const typename Plan::Queries queries{shared_address(shared)};
  const typename Warp::Keys keys{queries.base + queries.kBytes};
  const typename Warp::Values values{keys.base + keys.kBytes};
  const int first_row = threadIdx.x / 32 * Plan::kStrips * 16, first_column = blockIdx.y * Warp::kColumns;

  const auto load = [&](const auto& to, const Rows& cache, int key, int column) {
    const auto block_of = [&](int each) { return tile.block_of(each, a.cache); };
    a.cache.coding ? to.template load_codes<kThreads>(a, cache, tile, key, column, threadIdx.x, block_of)
                   : to.template load_runs<kThreads>(a, cache, tile, key, column, a.head_size - column, threadIdx.x);
    commit_copies();
  };
  const auto await = [&](const auto& to, CodingLine scales, int column) {
    await_copies<0>();
    if (a.cache.coding) to.template widen_codes<kThreads>(a, coding<T>(a, scales, tile.kv_head), column, threadIdx.x);
    __syncthreads();
  };
  const int first_key = tile.first_step(a, kKeys);
  const bool has_rows = first_row < tile.rows;
  if (tile.end_key > 0) {
    queries.template load_queries<kThreads>(a, tile, threadIdx.x);
    load(keys, a.cache.keys, first_key, 0);
  }

  Warp warp;
#pragma unroll
  for (int s = 0; s < Plan::kStrips; ++s) warp.softmax[s].start(tile, first_row + 16 * s);
  for (int key = first_key; key < tile.end_key; key += kKeys) {
    await(keys, kKeyScales, 0);
    load(values, a.cache.values, key, first_column);
    if (has_rows) warp.score(queries, first_row, keys);

    await(values, kValueScales, first_column);
    if (key + kKeys < tile.end_key) load(keys, a.cache.keys, key + kKeys, 0);
    if (!has_rows) continue;
    warp.weigh(a, key, tile.needs_mask(key, kKeys, a.window));
    warp.add(values);
  }
#pragma unroll
  for (int s = 0; s < Plan::kStrips; ++s) {
    warp.softmax[s].template write<T>(warp.sums[s], a, tile, first_row + 16 * s, first_column);
  }
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(Prefill<T, kHeadSize>::kThreads) prefill_kernel(const AttentionArgs a, Work work) {
  join_queue();
  work.for_each_tile(
      a, blockIdx.x, [](int item) { return item + gridDim.x; },
      [&](const RowTile& tile) {
        attend<T, kHeadSize>(a, tile);
        __syncthreads();
      });
}

void prefill_attention(const Queue& queue, const AttentionArgs& a, Tiles tiles) {
  with_16_bit_type(a.dtype, [&](auto type) {
    with_head_size(a.head_size, [&](auto size) {
      using T = decltype(type);
      constexpr int kHeadSize = decltype(size)::value;
      using Plan = Prefill<T, kHeadSize>;
      const Work work(a, tiles, Plan::kRows);
      const int blocks = tiles == Tiles::Prefixes ? 2 * multiprocessors(queue) : work.items;
      const dim3 grid(blocks, kHeadSize / Plan::Warp::kColumns);
      launch<prefill_kernel<T, kHeadSize>, Plan::kSharedBytes>(queue, grid, Plan::kThreads, a, work);
    });
  });
}

}  // namespace pinion::cuda
