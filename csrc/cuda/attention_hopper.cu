// Flash attention for prefills on compute capability 9.0, at head sizes 64 and 128.
//
// One warpgroup copies tiles into shared memory while the others take 64 rows each through wgmma. They take turns at
// the tensor cores, so that one's softmax runs under another's products. Blocks stay resident and draw tiles of rows
// from a counter, which lets the copies for the next tile begin before this one is written.
#include "cuda/attention/shared_tile.cuh"
#include "cuda/attention/softmax.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/hopper.cuh"
#endif

namespace pinion::cuda {

constexpr int kWarpgroup = 128;

template <int kHeadSize>
struct Hopper {
  // Small heads have more softmax for each product, and need a third warpgroup to hide it.
  static constexpr int kComputeGroups = kHeadSize == 64 ? 3 : 2;
  static constexpr int kLoadRegisters = kComputeGroups == 3 ? 32 : 72;
  static constexpr int kComputeRegisters = kComputeGroups == 3 ? 160 : 216;
  static constexpr int kThreads = (1 + kComputeGroups) * kWarpgroup;
  static constexpr int kRows = 64 * kComputeGroups, kKeys = 128, kStages = 2;
  using Queries = SharedTile<kRows, kHeadSize>;
  using Keys = SharedTile<kKeys, kHeadSize>;

  struct Shared {
    char queries[2][Queries::kBytes], keys[kStages][Keys::kBytes], values[kStages][Keys::kBytes];
    uint64_t query_barriers[2][2], key_barriers[kStages][2], value_barriers[kStages][2];
    RowTile tiles[2];  // These travel with the queries. One without rows ends the work.
    int ticket;
  };
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kLoaders = kWarpgroup / 2;  // Half of the warpgroup copies queries and keys, and half values.

// One thread's place in a ring of tiles that loaders fill and other warps drain.
template <class Tile, int kStages>
class Ring {
 public:
  __device__ Ring(void* tiles, void* barriers) : tiles_(shared_address(tiles)), barriers_(shared_address(barriers)) {}

  __device__ void initialise(int releases) {
    for (; step_ < kStages; ++step_) filled().initialise(kLoaders), drained().initialise(releases);
    step_ = 0;
  }

  template <class Load>
  __device__ void fill(const Load& load) {
    drained().await(step_ / kStages - 1);
    load(tile());
    commit_copies();
    await_copies<0>();
    publish_to_wgmma();
    filled().arrive();
    ++step_;
  }

  __device__ Tile acquire() const {
    filled().await(step_ / kStages);
    return tile();
  }

  // One lane can speak for a warp whose wgmma has ended, but not for what the other lanes read themselves.
  __device__ void release(bool every_lane = false) {
    if (every_lane || threadIdx.x % 32 == 0) drained().arrive();
    ++step_;
  }

  __device__ int stage() const { return step_ % kStages; }

 private:
  __device__ Tile tile() const { return {tiles_ + stage() * Tile::kBytes}; }
  __device__ Barrier filled() const { return {barriers_ + stage() * 16}; }
  __device__ Barrier drained() const { return {filled().address + 8}; }

  uint32_t tiles_, barriers_, step_ = 0;
};

template <class T, int kHeadSize>
class HopperBlock {
  using Plan = Hopper<kHeadSize>;
  using Queries = typename Plan::Queries;
  using Keys = typename Plan::Keys;
  static constexpr int kKeys = Plan::kKeys, kGroups = Plan::kComputeGroups;
  static constexpr int kTicketBarrier = 1, kFirstTurnBarrier = 2;

 public:
  __device__ HopperBlock(const AttentionArgs& a, typename Plan::Shared& shared)
      : a_(a),
        shared_(shared),
        queries_(shared.queries, shared.query_barriers),
        keys_(shared.keys, shared.key_barriers),
        values_(shared.values, shared.value_barriers) {
    if (threadIdx.x == 0) {
      queries_.initialise(kGroups * kWarpgroup + kLoaders);
      keys_.initialise(4 * kGroups), values_.initialise(4 * kGroups);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void load_queries_and_keys(int count, int* tickets) {
    for (int item = blockIdx.x; item < count; item = tickets ? draw(tickets) : count) {
      const RowTile tile = PrefillTiles<Plan::kRows>::find(a_, item, count);
      if (tile.rows <= 0) continue;
      queries_.fill([&](const Queries& to) {
        to.template load_queries<kLoaders>(a_, tile, threadIdx.x);
        if (threadIdx.x == 0) shared_.tiles[queries_.stage()] = tile;
      });
      load_cached(keys_, a_.cache.keys, tile);
    }
    queries_.fill([&](const Queries&) {
      if (threadIdx.x == 0) shared_.tiles[queries_.stage()].rows = 0;
    });
  }

  __device__ __forceinline__ void load_values() {
    for_each_tile([&](const RowTile& tile, const Queries&) { load_cached(values_, a_.cache.values, tile); });
  }

  __device__ __forceinline__ void compute(int warpgroup) {
    if (warpgroup == kGroups - 1) pass_turn(warpgroup);
    for_each_tile([&](const RowTile& tile, const Queries& queries) { attend(tile, queries, warpgroup); });
    if (warpgroup == 0) await_turn(warpgroup);
  }

 private:
  __device__ int draw(int* tickets) {
    if (threadIdx.x == 0) shared_.ticket = gridDim.x + atomicAdd(tickets, 1);
    sync_barrier(kTicketBarrier, kLoaders);
    const int ticket = shared_.ticket;
    sync_barrier(kTicketBarrier, kLoaders);
    return ticket;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) {
    while (true) {
      const Queries queries = queries_.acquire();
      const RowTile& tile = shared_.tiles[queries_.stage()];
      if (uniform(tile.rows) == 0) return;
      body(tile, queries);
      queries_.release(true);
    }
  }

  __device__ __forceinline__ void load_cached(Ring<Keys, Plan::kStages>& ring, const Rows& cache, const RowTile tile) {
    for (int key = tile.first_run(); key < tile.end_key; key += kKeys) {
      ring.fill([&](const Keys& to) {
        to.template load_runs<kLoaders>(a_, cache, tile, key, 0, kHeadSize, threadIdx.x % kLoaders);
      });
    }
  }

  __device__ static void await_turn(int warpgroup) { sync_barrier(kFirstTurnBarrier + warpgroup, 2 * kWarpgroup); }
  __device__ static void pass_turn(int warpgroup) {
    arrive_at_barrier(kFirstTurnBarrier + (warpgroup + 1) % kGroups, 2 * kWarpgroup);
  }

  __device__ __forceinline__ void attend(const RowTile& tile, const Queries& queries, int warpgroup) {
    const int first_row = warpgroup * 64 + threadIdx.x % kWarpgroup / 32 * 16;
    const int first_key = uniform(tile.first_run()), end_key = uniform(tile.end_key);
    Softmax softmax;
    Accumulator<kHeadSize> sums = {};
    if (end_key > 0) {
      Accumulator<kKeys> scores;
      Operand<kKeys> weights;
      softmax.start(tile, first_row);
      const Queries own{queries.base + warpgroup * 64 * 128};
      Keys keys = keys_.acquire();
      bool masked;
      const auto start_scores = [&](int key) {
        begin_products();
#pragma unroll
        for (int d = 0; d < kHeadSize / 16; ++d) {
          multiply_transposed<T>(scores, descriptor(own, d / 4 * Queries::kPanelBytes + d % 4 * 32),
                                 descriptor(keys, d / 4 * Keys::kPanelBytes + d % 4 * 32), d > 0);
        }
        commit_products();
        masked = tile.needs_mask(key, kKeys, a_.window);
      };
      const auto start_sums = [&] {
        const Keys values = values_.acquire();
        pin(sums), pin(weights);
        begin_products();
#pragma unroll
        for (int j = 0; j < kKeys / 16; ++j) multiply<T>(sums, weights[j], descriptor(values, j * 16 * 128));
        commit_products();
      };
      const auto weigh = [&](int key) {
        pin(scores);
        keys_.release();
        softmax.weigh(scores, a_, key, masked);
        pin(scores);
        // Waiting here also ends the basic block, without which ptxas moves the wait for the sums above the softmax.
        if (key + kKeys < end_key) keys = keys_.acquire();
      };
      const auto finish_sums = [&] {
        await_products<0>();
        pin(sums), pin(weights);
        values_.release();
      };

      start_scores(first_key);
      await_products<0>();
      weigh(first_key);
      to_operand<T>(scores, weights);
      // The values of one step are added while the scores of the next go through the softmax.
      for (int key = first_key + kKeys; key < end_key; key += kKeys) {
        await_turn(warpgroup);
        start_scores(key);
        start_sums();
        pass_turn(warpgroup);
        await_products<1>();
        weigh(key);
        finish_sums();
        scale_rows(sums, softmax.decays);
        to_operand<T>(scores, weights);
      }
      start_sums();
      finish_sums();
    }
    softmax.write<T>(sums, a_, RowTile(tile), first_row, 0);
  }

  const AttentionArgs& a_;
  typename Plan::Shared& shared_;
  Ring<Queries, 2> queries_;
  Ring<Keys, Plan::kStages> keys_, values_;
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(Hopper<kHeadSize>::kThreads, 1)
    hopper_prefill_kernel(const AttentionArgs a, int count, int* tickets) {
  using Plan = Hopper<kHeadSize>;
  extern __shared__ __align__(1024) char swizzled[];
  HopperBlock<T, kHeadSize> block(a, *reinterpret_cast<typename Plan::Shared*>(swizzled));
  join_queue();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Plan::kLoadRegisters));
    warp < 2 ? block.load_queries_and_keys(count, tickets) : block.load_values();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Plan::kComputeRegisters));
    block.compute(warp / 4 - 1);
  }
}

#else

// Other builds hold a placeholder, which the host tells from the real kernel by its thread limit.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(32) hopper_prefill_kernel(const AttentionArgs, int, int*) {
  __trap();
}

#endif

bool suits_hopper_prefill(const Queue& queue, const AttentionArgs& a) {
  return (a.head_size == 64 || a.head_size == 128) &&
         prepare<hopper_prefill_kernel<Half, 64>, 0>(queue).max_threads > kWarpgroup;
}

template <class T, int kHeadSize>
void launch_hopper_prefill(const Queue& queue, const AttentionArgs& a, Scratch& scratch) {
  using Plan = Hopper<kHeadSize>;
  const int count = PrefillTiles<Plan::kRows>::count(a), blocks = min(count, multiprocessors(queue));
  int* tickets = count > blocks ? reinterpret_cast<int*>(scratch.floats(1)) : nullptr;
  if (tickets) check(cudaMemsetAsync(tickets, 0, sizeof(int), queue.stream));
  launch<hopper_prefill_kernel<T, kHeadSize>, sizeof(typename Plan::Shared)>(queue, blocks, Plan::kThreads, a, count,
                                                                             tickets);
}

void hopper_prefill_attention(const Queue& queue, const AttentionArgs& a, Scratch& scratch) {
  with_16_bit_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    a.head_size == 64 ? launch_hopper_prefill<T, 64>(queue, a, scratch)
                      : launch_hopper_prefill<T, 128>(queue, a, scratch);
  });
}

}  // namespace pinion::cuda
