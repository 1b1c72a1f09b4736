// Grouped products of tall tiles on compute capability 9.0.
//
// One warpgroup gathers rows of x and of the weights into a ring of stages, and two others each multiply 64 places by
// 256 rows of the weights. Blocks stay resident, so the copies for the next tile run while this one is written.
#include "cuda/async_copy.cuh"
#include "cuda/experts/gate.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/hopper.cuh"
#endif

namespace pinion::cuda {
namespace tall {

constexpr int kLoaders = 128, kThreads = 3 * kLoaders, kColumns = 256, kStep = 64, kStages = 4;
constexpr int kRowBytes = 2 * kStep, kStageBytes = (kTallTile + kColumns) * kRowBytes;
constexpr int kSharedBytes = kStages * (kStageBytes + 16);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The places and then the weights, in wgmma's 128-byte swizzle.
struct Stage {
  static constexpr int kPanelBytes = kStageBytes;
  uint32_t base, barriers;
  int lap;

  __device__ Stage(const char* ring, uint32_t turn)
      : base(shared_address(ring) + turn % kStages * kStageBytes),
        barriers(shared_address(ring) + kStages * kStageBytes + turn % kStages * 16),
        lap(turn / kStages) {}
  __device__ Barrier filled() const { return {barriers}; }
  __device__ Barrier drained() const { return {barriers + 8}; }
};

// Calls `body` with each of this block's tiles and its first output. The spare tiles come last.
template <class Body>
__device__ __forceinline__ void each_item(const GroupedArgs& a, int column_blocks, const Body& body) {
#pragma unroll 1
  for (int item = blockIdx.x; item < a.grouping.tile_count * column_blocks; item += gridDim.x) {
    const ExpertTile tile = a.grouping.tiles[item / column_blocks];
    if (uniform(tile.count) == 0) return;
    body(tile, item % column_blocks * (kColumns >> a.gated));
  }
}

// Each 32 rows of the weights are shuffled so that a thread's 8 sums among them are neighbouring outputs. When gated,
// the second half of the columns has the partners of the first.
template <class T>
__device__ __forceinline__ void load(const GroupedArgs& a, int column_blocks, const char* ring) {
  constexpr int kPass = kLoaders / 8;
  const Grouping& g = a.grouping;
  const int r = threadIdx.x / 8, chunk = threadIdx.x % 8, own = r * kRowBytes + (chunk ^ r % 8) * 16;
  const uint32_t pitch = 2 * a.inputs;
  uint32_t turn = 0;
  each_item(a, column_blocks, [&](const ExpertTile& tile, int first_output) {
    uint64_t x[kTallTile / kPass];
#pragma unroll
    for (int i = 0; i < kTallTile / kPass; ++i) {
      const int place = tile.start + min(r + i * kPass, tile.count - 1);
      x[i] = uint64_t(row<T>(g.x, g.sources ? g.sources[place] : place));
    }
    const int output = first_output + r % 8 / 2 * 8 + r / 8 * 2 + r % 2;
    const uint64_t weights = uint64_t(a.weight) + (uint64_t(tile.expert) * g.height + output) * pitch;
    const uint64_t halves[] = {weights, weights + uint64_t(a.gated ? a.outputs : kColumns / 2) * pitch};
    const int left[] = {a.outputs - output, a.outputs - output - (a.gated ? 0 : kColumns / 2)};
#pragma unroll 1
    for (uint32_t byte = 16 * chunk; byte < pitch + 16 * chunk; byte += kRowBytes) {
      const Stage to(ring, turn++);
      to.drained().await(to.lap - 1);
#pragma unroll
      for (int i = 0; i < kColumns / kPass; ++i) {
        const int half = i / 8, down = i % 8 / 2 * 32 + i % 2 * 4;
        copy_16_bytes(to.base + own + (kTallTile + i * kPass) * kRowBytes, halves[half] + (down * pitch + byte),
                      down < left[half] && byte < pitch);
      }
#pragma unroll
      for (int i = 0; i < kTallTile / kPass; ++i) {
        copy_16_bytes(to.base + own + i * kPass * kRowBytes, x[i] + byte, r + i * kPass < tile.count && byte < pitch);
      }
      to.filled().arrive_after_copies();
    }
  });
  commit_copies(), await_copies<0>();
}

template <class T>
__device__ __forceinline__ void multiply_and_write(const GroupedArgs& a, int column_blocks, const char* ring) {
  const int lane = threadIdx.x % 32, first_place = uniform(threadIdx.x / kLoaders - 1) * 64;
  const int steps = divide_up(a.inputs, kStep);
  const auto release = [&](uint32_t turn) {
    if (lane == 0) Stage(ring, turn).drained().arrive();
  };
  uint32_t turn = 0;
  float sums[kColumns / 8][4];
  each_item(a, column_blocks, [&](const ExpertTile& tile, int first_output) {
    if (uniform(tile.count) <= first_place) {
      for (int step = 0; step < steps; ++step) {
        const Stage from(ring, turn);
        from.filled().await(from.lap);
        __syncwarp();
        release(turn++);
      }
      return;
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn) {
      const Stage from(ring, turn);
      from.filled().await(from.lap);
      publish_to_wgmma();
      begin_products();
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 32) {
        multiply_transposed<T>(sums, descriptor(from, first_place * kRowBytes + byte),
                               descriptor(from, kTallTile * kRowBytes + byte), step > 0 || byte > 0);
      }
      commit_products();
      await_products<1>();
      if (step > 0) release(turn - 1);
    }
    await_products<0>();
    pin(sums);
    release(turn - 1);

    // `value` gets a column group, and which of the thread's four sums in it.
    const auto write = [&](auto runs, const auto& value) {
#pragma unroll
      for (int i = 0; i < 2 * runs.value; ++i) {
        const int run = i % runs.value, lower = i / runs.value, output = first_output + 32 * run + lane % 4 * 8;
        const int r = first_place + threadIdx.x / 32 % 4 * 16 + 8 * lower + lane / 4;
        const auto pack = Pack<T, 8>::of([&](int j) { return value(4 * run + j / 2, 2 * lower + j % 2); });
        T* const to = static_cast<T*>(a.grouping.out) + int64_t{tile.start + r} * a.outputs + output;
        if (r < tile.count && output < a.outputs) *reinterpret_cast<Pack<T, 8>*>(to) = pack;
      }
    };
    const auto write_gated = [&](Activation kind, float limit) {
      write(std::integral_constant<int, 4>{},
            [&](int g, int c) { return apply_gate(kind, limit, sums[g][c], sums[g + kColumns / 16][c]); });
    };
    if (!a.gated) {
      write(std::integral_constant<int, 8>{}, [&](int g, int c) { return sums[g][c]; });
    } else if (a.activation == Activation::Silu && a.limit == INFINITY) {
      write_gated(Activation::Silu, INFINITY);  // The tensor cores wait meanwhile, so the usual gate has its own code.
    } else {
      write_gated(a.activation, a.limit);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) grouped_linear_kernel(const GroupedArgs a, int column_blocks) {
  extern __shared__ __align__(1024) char swizzled[];
  if (threadIdx.x < kStages) {
    const Stage stage(swizzled, threadIdx.x);
    stage.filled().initialise(kLoaders), stage.drained().initialise((kThreads - kLoaders) / 32);
  }
  __syncthreads();
  await_previous_kernel();
  if (uniform(threadIdx.x) < kLoaders) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    load<T>(a, column_blocks, swizzled);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    multiply_and_write<T>(a, column_blocks, swizzled);
  }
}

#else

// Other builds hold a placeholder, which the host tells from the real kernel by its thread limit.
template <class T>
__global__ void __launch_bounds__(32) grouped_linear_kernel(const GroupedArgs, int) {
  __trap();
}

#endif

}  // namespace tall

bool has_hopper_grouped_linear(const Queue& queue) {
  return prepare<tall::grouped_linear_kernel<Half>, 0>(queue).max_threads >= tall::kThreads;
}

void hopper_grouped_linear(const Queue& queue, const GroupedArgs& a) {
  const int column_blocks = divide_up(a.grouping.height, tall::kColumns);
  const int blocks = min(a.grouping.tile_count * column_blocks, multiprocessors(queue));
  with_16_bit_type(a.grouping.dtype, [&](auto type) {
    launch<tall::grouped_linear_kernel<decltype(type)>, tall::kSharedBytes>(queue, blocks, tall::kThreads, a,
                                                                            column_blocks);
  });
}

}  // namespace pinion::cuda
