// Flash attention for prefills on compute capability 9.0, at head sizes 64, 128 and 256.
//
// One warpgroup has tiles copied into shared memory while the others take 64 rows each through wgmma. Blocks stay
// resident and draw tiles of rows from a counter, which lets the copies for the next tile begin before this one is
// written.
//
// Long prompts are bound by L2 and by power, so there two blocks form a cluster. They split a tile of twice the rows,
// and each fetches half of its keys and values for both.
#include "cuda/attention/bulk_tile.cuh"
#include "cuda/attention/shared_tile.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/work.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/hopper.cuh"
#include "cuda/mma.cuh"
#endif

namespace pinion::cuda {

constexpr int kWarpgroup = 128;
constexpr int kHopperSharedBytes = 227 * 1024;

template <int kHeadSize>
struct Hopper {
  // Small heads have more softmax for each product, and need a third warpgroup to hide it.
  static constexpr int kComputeGroups = kHeadSize == 64 ? 3 : 2;
  static constexpr int kLoadRegisters = kComputeGroups == 3 ? 32 : 40;
  static constexpr int kComputeRegisters = kComputeGroups == 3 ? 160 : 232;
  static constexpr int kThreads = (1 + kComputeGroups) * kWarpgroup;
  static constexpr int kRows = 64 * kComputeGroups, kKeys = kHeadSize == 256 ? 80 : 128, kStages = 2;
  static constexpr bool kHoldsQueries = kHeadSize == 128;  // In registers, of which the others have too few.
  using Queries = SharedTile<kRows, kHeadSize>;
  using Keys = BulkTile<kKeys, kHeadSize>;
  static constexpr int kQueryStages = 2 * Queries::kBytes + 2 * kStages * Keys::kBytes < kHopperSharedBytes ? 2 : 1;

  struct Shared {
    char queries[kQueryStages][Queries::kBytes], keys[kStages][Keys::kBytes], values[kStages][Keys::kBytes];
    RowTile tiles[2];  // One without rows ends the work.
    uint64_t tile_barriers[2][2], query_barriers[kQueryStages][2], key_barriers[kStages][2], value_barriers[kStages][2];
    uint64_t edge_barrier;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes && kSegment % kKeys == 0);
};

struct CacheMaps {
  CUtensorMap keys, values;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kQueryLoaders = 64;

__device__ inline int cluster_size() { return __clusterSizeInBlocks(); }
__device__ inline int cluster_rank() { return __clusterRelativeBlockRank(); }
__device__ inline void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

// One thread's place in a ring of buffers that some warps fill and others drain.
template <int kStages>
class Ring {
 public:
  __device__ explicit Ring(void* barriers) : barriers_(shared_address(barriers)) {}

  __device__ void initialise(int fillers, int drainers) {
    for (; step_ < kStages; ++step_) filled().initialise(fillers), drained().initialise(drainers);
    step_ = 0;
  }

  __device__ int await_empty() const { return drained().await(step_ / kStages - 1), step_ % kStages; }
  __device__ int await_full() const { return filled().await(step_ / kStages), step_ % kStages; }
  __device__ void advance() { ++step_; }

  __device__ Barrier filled() const { return {barriers_ + step_ % kStages * 16}; }
  __device__ Barrier drained() const { return {filled().address + 8}; }

 private:
  uint32_t barriers_, step_ = 0;
};

template <class T, int kHeadSize>
class HopperBlock {
  using Plan = Hopper<kHeadSize>;
  using Queries = typename Plan::Queries;
  using Keys = typename Plan::Keys;
  using KeyRing = Ring<Plan::kStages>;
  static constexpr int kKeys = Plan::kKeys, kGroups = Plan::kComputeGroups;

 public:
  __device__ HopperBlock(const AttentionArgs& a, typename Plan::Shared& shared)
      : a_(a),
        shared_(shared),
        tiles_(shared.tile_barriers),
        queries_(shared.query_barriers),
        keys_(shared.key_barriers),
        values_(shared.value_barriers) {
    if (threadIdx.x == 0) {
      tiles_.initialise(1, cluster_size() * Plan::kThreads - 32);
      queries_.initialise(kQueryLoaders, kGroups * kWarpgroup);
      keys_.initialise(1, cluster_size() * 4 * kGroups), values_.initialise(1, cluster_size() * 4 * kGroups);
      edge_barrier().initialise(1);
      publish_to_wgmma();
    }
    sync_cluster();
  }

  // In a cluster's first block, this warp also finds the tiles.
  __device__ __forceinline__ void load_keys(const CUtensorMap& map, const Work& work, int* tickets) {
    const auto load = [&](const RowTile& tile) { load_cached<false>(keys_, shared_.keys, map, tile); };
    if (cluster_rank() > 0) return for_each_tile(load);
    const int clusters = gridDim.x / cluster_size();
    const auto next = [&](int item) {
      if (!tickets) return item + clusters;
      return clusters + uniform(threadIdx.x == 0 ? atomicAdd(tickets, 1) : 0);
    };
    work.for_each_tile(a_, blockIdx.x / cluster_size(), next, [&](const RowTile& tile) { announce(tile), load(tile); });
    announce(RowTile{});
  }

  __device__ __forceinline__ void load_values(const CUtensorMap& map) {
    for_each_tile([&](const RowTile& tile) { load_cached<true>(values_, shared_.values, map, tile); });
  }

  __device__ __forceinline__ void load_queries() {
    for_each_tile([&](const RowTile& tile) {
      if (tile.end_key == 0) return;
      const Queries to{shared_address(shared_.queries[queries_.await_empty()])};
      const int thread = threadIdx.x % kQueryLoaders;
      to.template load_queries<kQueryLoaders>(a_, RowTile(tile), thread, cluster_rank() * Plan::kRows);
      commit_copies();
      await_copies<0>();
      publish_to_wgmma();
      queries_.filled().arrive();
      queries_.advance();
    });
  }

  __device__ __forceinline__ void compute(int warpgroup) {
    for_each_tile([&](const RowTile& tile) {
      uniform(tile.rows) > cluster_rank() * Plan::kRows + warpgroup * 64 ? attend(tile, warpgroup) : pass(tile);
    });
  }

 private:
  __device__ Barrier edge_barrier() const { return {shared_address(&shared_.edge_barrier)}; }

  __device__ void announce(const RowTile& tile) {
    RowTile* to = &shared_.tiles[tiles_.await_empty()];
    if (threadIdx.x == 0) {
      *to = tile;
      if (cluster_size() > 1) {
        *static_cast<RowTile*>(__cluster_map_shared_rank(to, 1)) = tile;
        fence_cluster();
        tiles_.filled().arrive_in(1);
      }
      tiles_.filled().arrive();
    }
    __syncwarp();
    tiles_.advance();
  }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) {
    while (true) {
      const RowTile& tile = shared_.tiles[tiles_.await_full()];
      if (cluster_rank() > 0) fence_cluster();
      if (uniform(tile.rows) == 0) return;
      body(tile);
      tiles_.drained().arrive_in(0);
      tiles_.advance();
    }
  }

  // A lane takes each run. A run may hold rows that the tile does not see, and those may be NaN. Masking deals with
  // that in keys, but a weight of 0 would not cancel it in values, so there the rows are cleared.
  template <bool kClears>
  __device__ __forceinline__ void load_cached(KeyRing& ring, void* stages, const CUtensorMap& map,
                                              const RowTile& tile) {
    const int lane = threadIdx.x % 32, first = tile.first_key, end = tile.end_key;
#pragma unroll 1
    for (int key = tile.first_step(a_, kKeys); key < end; key += kKeys) {
      const int own_key = key + lane * kRun;
      const bool has_run = lane < kKeys / kRun;
      const bool seen = has_run && own_key < end && own_key + kRun > first;
      const int block = seen ? tile.block_of(own_key, a_.cache) : Keys::kNoBlock;
      const bool edge = kClears && (key < first || (key + kKeys > end && end % kRun));
      const bool to_both = cluster_size() > 1 && !edge;
      const Keys to{shared_address(stages) + ring.await_empty() * Keys::kBytes};
      const Barrier landed = edge ? edge_barrier() : ring.filled();
      if (lane == 0) landed.arrive_expecting(Keys::kBytes);
      __syncwarp();
      if (has_run && (!to_both || lane % 2 == cluster_rank())) {
        to.load_run(lane, map, a_, tile.kv_head, block, own_key, landed, to_both);
      }
      if (edge) {
        landed.await(edges_++);
        to.clear_rows(0, first - key);
        to.clear_rows(min(end - key, kKeys), min(divide_up(end - key, kRun) * kRun, kKeys));
        publish_to_wgmma();
        __syncwarp();
        if (lane == 0) ring.filled().arrive();
      }
      ring.advance();
    }
  }

  // One lane can speak for a warp whose wgmma has ended.
  __device__ static void release(KeyRing& ring) {
    if (threadIdx.x % 32 < cluster_size()) ring.drained().arrive_in(threadIdx.x % 32);
    ring.advance();
  }

  // For a warpgroup that has no rows, as in a decode.
  __device__ __forceinline__ void pass(const RowTile& tile) {
    const int end_key = uniform(tile.end_key);
    if (end_key == 0) return;
    queries_.await_full(), queries_.drained().arrive(), queries_.advance();
#pragma unroll 1
    for (int key = uniform(tile.first_step(a_, kKeys)); key < end_key; key += kKeys) {
      keys_.await_full(), __syncwarp(), release(keys_);
      values_.await_full(), __syncwarp(), release(values_);
    }
  }

  __device__ __forceinline__ void attend(const RowTile& tile, int warpgroup) {
    const int own_row = warpgroup * 64 + threadIdx.x % kWarpgroup / 32 * 16;
    const int first_key = uniform(tile.first_step(a_, kKeys)), end_key = uniform(tile.end_key);
    Softmax softmax;
    Accumulator<kHeadSize> sums = {};
    if (end_key > 0) {
      Accumulator<kKeys> scores;
      Operand<kKeys> weights;
      Operand<kHeadSize> held;
      softmax.start(tile, cluster_rank() * Plan::kRows + own_row);
      const Queries queries{shared_address(shared_.queries) + queries_.await_full() * Queries::kBytes};
      const Queries own{queries.base + warpgroup * 64 * 128};
      const auto release_queries = [&] { queries_.drained().arrive(), queries_.advance(); };
      if constexpr (Plan::kHoldsQueries) {
#pragma unroll
        for (int d = 0; d < kHeadSize / 16; ++d) {
          load_matrices(held[d], queries.chunk(own_row + threadIdx.x % 16, 2 * d + threadIdx.x % 32 / 16));
        }
        pin(held);
        release_queries();
      }
      Keys keys;
      bool masked;
      const auto await_keys = [&] { keys = {shared_address(shared_.keys) + keys_.await_full() * Keys::kBytes}; };
      const auto start_scores = [&](int key) {
        begin_products();
#pragma unroll
        for (int d = 0; d < kHeadSize / 16; ++d) {
          const uint64_t right = descriptor<Keys::kEightRowsBytes>(keys, d / 4 * Keys::kPanelBytes + d % 4 * 32);
          if constexpr (Plan::kHoldsQueries) {
            multiply_transposed<T>(scores, held[d], right, d > 0);
          } else {
            multiply_transposed<T>(scores, descriptor(own, d / 4 * Queries::kPanelBytes + d % 4 * 32), right, d > 0);
          }
        }
        commit_products();
        masked = tile.needs_mask(key, kKeys, a_.window);
      };
      const auto start_sums = [&] {
        const Keys values{shared_address(shared_.values) + values_.await_full() * Keys::kBytes};
        pin(sums), pin(weights);
        begin_products();
#pragma unroll
        for (int j = 0; j < kKeys / 16; ++j) {
          multiply<T>(sums, weights[j], descriptor<Keys::kEightRowsBytes>(values, 2 * j * Keys::kEightRowsBytes));
        }
        commit_products();
      };
      const auto weigh = [&](int key) {
        pin(scores);
        release(keys_);
        if (!Plan::kHoldsQueries && key + kKeys >= end_key) release_queries();
        softmax.weigh(scores, a_, key, masked);
        pin(scores);
        // Waiting here also ends the basic block, without which ptxas moves the wait for the sums above the softmax.
        if (key + kKeys < end_key) await_keys();
      };
      const auto finish_sums = [&] {
        await_products<0>();
        pin(sums), pin(weights);
        release(values_);
      };

      await_keys();
      start_scores(first_key);
      await_products<0>();
      weigh(first_key);
      to_operand<T>(scores, weights);
      // The values of one step are added while the scores of the next go through the softmax.
      for (int key = first_key + kKeys; key < end_key; key += kKeys) {
        start_scores(key);
        start_sums();
        await_products<1>();
        weigh(key);
        finish_sums();
        softmax.rescale(sums);
        to_operand<T>(scores, weights);
      }
      start_sums();
      finish_sums();
    }
    softmax.write<T>(sums, a_, RowTile(tile), cluster_rank() * Plan::kRows + own_row, 0);
  }

  const AttentionArgs& a_;
  typename Plan::Shared& shared_;
  Ring<2> tiles_;
  Ring<Plan::kQueryStages> queries_;
  KeyRing keys_, values_;
  int edges_ = 0;
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(Hopper<kHeadSize>::kThreads, 1)
    hopper_prefill_kernel(const __grid_constant__ CacheMaps maps, const AttentionArgs a, Work work, int* tickets) {
  using Plan = Hopper<kHeadSize>;
  extern __shared__ __align__(1024) char swizzled[];
  HopperBlock<T, kHeadSize> block(a, *reinterpret_cast<typename Plan::Shared*>(swizzled));
  join_queue();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Plan::kLoadRegisters));
    warp == 0   ? block.load_keys(maps.keys, work, tickets)
    : warp == 1 ? block.load_values(maps.values)
                : block.load_queries();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Plan::kComputeRegisters));
    block.compute(warp / 4 - 1);
  }
  if (cluster_size() > 1) sync_cluster();  // The other block may still be writing to this one's barriers.
}

#else

// Other builds hold a placeholder, which the host tells from the real kernel by its thread limit.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(32)
    hopper_prefill_kernel(const __grid_constant__ CacheMaps, const AttentionArgs, Work, int*) {
  __trap();
}

#endif

bool suits_hopper_prefill(const Queue& queue, const AttentionArgs& a) {
  return (a.head_size == 64 || a.head_size == 128 || a.head_size == 256) &&
         prepare<hopper_prefill_kernel<Half, 64>, 0>(queue).max_threads > kWarpgroup;
}

template <class T, int kHeadSize>
void launch_hopper_prefill(const Queue& queue, const AttentionArgs& a, Tiles tiles, Scratch& scratch) {
  using Plan = Hopper<kHeadSize>;
  const bool is_long = tiles == Tiles::Prefills && min(a.max_blocks << a.cache.block_shift, a.window) > 4096 &&
                       a.max_query_len >= 1024 && Work(a, tiles, Plan::kRows).items >= 2 * multiprocessors(queue);
  const int cluster = is_long ? 2 : 1;
  const Work work(a, tiles, cluster * Plan::kRows);
  const int clusters = min(work.items, multiprocessors(queue) / cluster);
  // Pieces of prefixes are cut to about one size, and need no counter to even them out. Decodes are bound by memory.
  const bool draws = tiles == Tiles::Prefills && work.items > clusters;
  int* tickets = draws ? reinterpret_cast<int*>(scratch.floats(1)) : nullptr;
  if (tickets) check(cudaMemsetAsync(tickets, 0, sizeof(int), queue.stream));
  check(cudaSetDevice(queue.device));  // The driver makes the maps, and a new thread has no context yet.
  const CacheMaps maps{map_cache(a, a.cache.keys), map_cache(a, a.cache.values)};
  constexpr int kBytes = sizeof(typename Plan::Shared);
  launch_clusters<hopper_prefill_kernel<T, kHeadSize>, kBytes>(queue, clusters * cluster, cluster, Plan::kThreads,
                                                               kBytes, maps, a, work, tickets);
}

void hopper_prefill_attention(const Queue& queue, const AttentionArgs& a, Tiles tiles, Scratch& scratch) {
  with_16_bit_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    if (a.head_size == 64) return launch_hopper_prefill<T, 64>(queue, a, tiles, scratch);
    if (a.head_size == 128) return launch_hopper_prefill<T, 128>(queue, a, tiles, scratch);
    launch_hopper_prefill<T, 256>(queue, a, tiles, scratch);
  });
}

}  // namespace pinion::cuda
