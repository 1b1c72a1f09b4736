// Flash attention for prefills on compute capability 9.0, at head sizes 64 and 128.
//
// One warpgroup copies tiles into shared memory while two others take 64 rows each through wgmma. Those two take
// turns at the tensor cores, so that one's softmax runs under the other's products. Blocks stay resident and work
// through many tiles of rows, which lets the copies for the next begin before this one is written.
#include "cuda/attention/shared_tile.cuh"
#include "cuda/attention/softmax.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/attention/hopper.cuh"
#endif

namespace pinion::cuda {

constexpr int kWarpgroup = 128;
constexpr int kHopperThreads = 3 * kWarpgroup;
constexpr int kHopperRows = 128;
constexpr int kHopperStages = 2;

template <int kHeadSize>
using HopperTile = SharedTile<128, kHeadSize>;

// One tile of queries, the stages of keys and of values, and the barriers.
template <int kHeadSize>
constexpr int kHopperSharedBytes = (1 + 2 * kHopperStages) * (HopperTile<kHeadSize>::kBytes + 16);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kHopperKeys = 128;
constexpr int kLoaders = kWarpgroup / 2;  // Half of the warpgroup copies keys, and half queries and values.
constexpr int kComputeWarps = 8;

// One thread's place in a ring of tiles that loaders fill and compute warps drain.
template <int kHeadSize, int kStages>
class Ring {
 public:
  __device__ Ring(uint32_t tiles, uint32_t barriers) : tiles_(tiles), barriers_(barriers) {}

  __device__ void initialise() {
    for (int i = 0; i < kStages; ++i, ++step_) filled().initialise(kLoaders), drained().initialise(kComputeWarps);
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

  __device__ HopperTile<kHeadSize> acquire() const {
    filled().await(step_ / kStages);
    return tile();
  }

  __device__ void release() {
    if (threadIdx.x % 32 == 0) drained().arrive();
    ++step_;
  }

 private:
  __device__ HopperTile<kHeadSize> tile() const { return {tiles_ + step_ % kStages * HopperTile<kHeadSize>::kBytes}; }
  __device__ Barrier filled() const { return {barriers_ + step_ % kStages * 16}; }
  __device__ Barrier drained() const { return {filled().address + 8}; }

  uint32_t tiles_, barriers_, step_ = 0;
};

template <int kHeadSize>
struct Rings {
  static constexpr int kTile = HopperTile<kHeadSize>::kBytes, kBarriers = (1 + 2 * kHopperStages) * kTile;
  Ring<kHeadSize, 1> queries;
  Ring<kHeadSize, kHopperStages> keys, values;

  __device__ explicit Rings(uint32_t base)
      : queries(base, base + kBarriers),
        keys(base + kTile, base + kBarriers + 16),
        values(base + (1 + kHopperStages) * kTile, base + kBarriers + (1 + kHopperStages) * 16) {}
};

// Tiles shorten as they go, so every other round is dealt out backwards to keep the blocks level.
template <class Body>
__device__ __forceinline__ void for_each_tile(const AttentionArgs& a, int count, const Body& body) {
  for (int round = 0;; ++round) {
    const int item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (item >= count) return;
    const RowTile tile = PrefillTiles<kHopperRows>::find(a, item, count);
    if (tile.rows > 0) body(tile);
  }
}

template <int kHeadSize>
__device__ __forceinline__ void load_tiles(const AttentionArgs& a, int count, Rings<kHeadSize>& rings) {
  const bool takes_keys = threadIdx.x < kLoaders;
  const int thread = threadIdx.x % kLoaders;
  const Rows cache = takes_keys ? a.cache.keys : a.cache.values;
  auto ring = takes_keys ? rings.keys : rings.values;
  for_each_tile(a, count, [&](const RowTile& tile) {
    if (tile.end_key > 0 && !takes_keys) {
      rings.queries.fill([&](auto to) { to.template load_queries<kLoaders>(a, tile, thread); });
    }
    for (int key = tile.first_run(); key < tile.end_key; key += kHopperKeys) {
      ring.fill([&](auto to) { to.template load_runs<kLoaders>(a, cache, tile, key, 0, kHeadSize, thread); });
    }
  });
}

// Named barriers 1 and 2 pass the tensor cores back and forth between the two compute warpgroups.
__device__ inline void await_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
__device__ inline void pass_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory"); }

template <class T, int kHeadSize>
__device__ __forceinline__ void attend(const AttentionArgs& a, const RowTile& tile, int warpgroup,
                                       Rings<kHeadSize>& rings) {
  using Tile = HopperTile<kHeadSize>;
  const int first_row = warpgroup * 64 + threadIdx.x % kWarpgroup / 32 * 16;
  Softmax softmax;
  Accumulator<kHeadSize> sums = {};
  if (tile.end_key > 0) {
    Accumulator<kHopperKeys> scores;
    Operand<kHopperKeys> weights;
    softmax.start(tile, first_row);
    const Tile queries{rings.queries.acquire().base + warpgroup * 64 * 128};
    Tile keys = rings.keys.acquire();
    const auto start_scores = [&] {
      begin_products();
#pragma unroll
      for (int d = 0; d < kHeadSize / 16; ++d) {
        const int offset = d / 4 * Tile::kPanelBytes + d % 4 * 32;
        multiply_transposed<T>(scores, descriptor(queries, offset), descriptor(keys, offset), d > 0);
      }
      commit_products();
    };
    const auto start_sums = [&] {
      const Tile values = rings.values.acquire();
      pin(sums), pin(weights);
      begin_products();
#pragma unroll
      for (int j = 0; j < kHopperKeys / 16; ++j) multiply<T>(sums, weights[j], descriptor(values, j * 16 * 128));
      commit_products();
    };
    const auto weigh = [&](int key) {
      pin(scores);
      rings.keys.release();
      if (key + kHopperKeys >= tile.end_key) rings.queries.release();
      softmax.weigh(scores, a, key, tile.needs_mask(key, kHopperKeys, a.window));
      pin(scores);
      // Waiting here also ends the basic block, without which ptxas moves the wait for the sums above the softmax.
      if (key + kHopperKeys < tile.end_key) keys = rings.keys.acquire();
    };
    const auto finish_sums = [&] {
      await_products<0>();
      pin(sums), pin(weights);
      rings.values.release();
    };

    start_scores();
    await_products<0>();
    weigh(tile.first_run());
    to_operand<T>(scores, weights);
    // The values of one step are added while the scores of the next go through the softmax.
    for (int key = tile.first_run() + kHopperKeys; key < tile.end_key; key += kHopperKeys) {
      await_turn(warpgroup);
      start_scores();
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
  softmax.write<T>(sums, a, tile, first_row, 0);
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kHopperThreads, 1) hopper_prefill_kernel(const AttentionArgs a, const int count) {
  extern __shared__ __align__(1024) char swizzled[];
  Rings<kHeadSize> rings(shared_address(swizzled));
  if (threadIdx.x == 0) rings.queries.initialise(), rings.keys.initialise(), rings.values.initialise();
  __syncthreads();
  await_previous_kernel();
  // The shuffle shows the compiler that the value is the same across the warp.
  const int warpgroup = __shfl_sync(kWholeWarp, int(threadIdx.x / kWarpgroup), 0) - 1;
  if (warpgroup < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    load_tiles(a, count, rings);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    if (warpgroup == 1) pass_turn(warpgroup);
    for_each_tile(a, count, [&](const RowTile& tile) { attend<T>(a, tile, warpgroup, rings); });
    if (warpgroup == 0) await_turn(warpgroup);
  }
}

#else

// Other builds hold a placeholder, which the host tells from the real kernel by its thread limit.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(32) hopper_prefill_kernel(const AttentionArgs, const int) {
  __trap();
}

#endif

bool suits_hopper_prefill(const Queue& queue, const AttentionArgs& a) {
  return (a.head_size == 64 || a.head_size == 128) &&
         prepare<hopper_prefill_kernel<Half, 64>, 0>(queue).max_threads == kHopperThreads;
}

void hopper_prefill_attention(const Queue& queue, const AttentionArgs& a) {
  const int count = PrefillTiles<kHopperRows>::count(a), blocks = min(count, multiprocessors(queue));
  with_16_bit_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    a.head_size == 64
        ? launch<hopper_prefill_kernel<T, 64>, kHopperSharedBytes<64>>(queue, blocks, kHopperThreads, a, count)
        : launch<hopper_prefill_kernel<T, 128>, kHopperSharedBytes<128>>(queue, blocks, kHopperThreads, a, count);
  });
}

}  // namespace pinion::cuda
