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
  static_assert(kSharedBytes <= kPortableSharedBytes);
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

  const auto load_keys = [&](int key) {
    keys.template load_runs<kThreads>(a, a.cache.keys, tile, key, 0, a.head_size, threadIdx.x);
    commit_copies();
  };
  if (tile.end_key > 0) {
    queries.template load_queries<kThreads>(a, tile, threadIdx.x);
    load_keys(tile.first_run());
  }

  Warp warp;
#pragma unroll
  for (int s = 0; s < Plan::kStrips; ++s) warp.softmax[s].start(tile, first_row + 16 * s);
  for (int key = tile.first_run(); key < tile.end_key; key += kKeys) {
    await_copies<0>();
    __syncthreads();
    values.template load_runs<kThreads>(a, a.cache.values, tile, key, first_column, a.head_size - first_column,
                                        threadIdx.x);
    commit_copies();
    warp.score(queries, first_row, keys);

    await_copies<0>();
    __syncthreads();
    if (key + kKeys < tile.end_key) load_keys(key + kKeys);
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
  work.for_each_tile(a, blockIdx.x, [](int item) { return item + gridDim.x; }, [&](const RowTile& tile) {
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
      const int blocks = tiles == Tiles::Prefills ? work.items : 2 * multiprocessors(queue);
      const dim3 grid(blocks, kHeadSize / Plan::Warp::kColumns);
      launch<prefill_kernel<T, kHeadSize>, Plan::kSharedBytes>(queue, grid, Plan::kThreads, a, work);
    });
  });
}

}  // namespace pinion::cuda
