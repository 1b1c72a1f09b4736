// A matrix product in which a row's result does not depend on the other rows.
//
// Every output is one chain of tensor-core steps over the inputs, 16 at a time and in order. The tiles may then follow
// the number of rows freely. As the inputs cannot be split, few rows fill the GPU through narrow tiles and deep rings.
//
// On compute capability 9.0, three warps have TMA fill a ring of stages, and one or two warpgroups take 64 rows each
// through wgmma. Blocks stay resident. Elsewhere the matrix is the one expert of a grouped product, which adds in that
// order too.
#include "cuda/activation.cuh"
#include "cuda/async_copy.cuh"
#include "cuda/barriers.cuh"
#include "cuda/experts/kernels.h"
#include "cuda/mma.cuh"
#include "cuda/tensor_map.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/hopper.cuh"
#endif

namespace pinion::cuda {
namespace ordered {

constexpr int kPanel = 64, kRowBytes = 2 * kPanel;  // The inputs that one copy brings.
constexpr int kLoaders = 3;
constexpr int kPrefetchBytes = 6 << 20;  // As in skinny_linear.cu.
constexpr int kGroupRows = 64, kGroupThreads = 128, kMostThreads = 2 * kGroupThreads + 32 * kLoaders;
constexpr int kBand = 2048;  // Blocks go down this many rows before they go across, so that both operands stay in L2.

// Past the last input they hold zeros, which change no sum.
__host__ __device__ constexpr int panels_in_a_stage(int columns) { return columns <= 64 ? 4 : 256 / columns; }

struct Tiling {
  int columns, groups;  // Rows of the weights, and warpgroups.
  // The blocks of a cluster lie side by side or one below the other, and each fetches a part of what they share.
  int across, down;
  int prefetch_bytes;
};

struct Plan : Tiling {
  int x_rows, fetched_rows;  // The room for x in a panel, and the part of it that is filled.
  int stages;
  int row_tiles, column_tiles, band;  // In clusters.
};

struct Maps {
  CUtensorMap x, weight;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Panel {
  static constexpr int kPanelBytes = 1024;
  uint32_t base;
};

template <class T, int kColumns>
class Block {
  static constexpr int kPanels = panels_in_a_stage(kColumns);

 public:
  __device__ Block(const ProductArgs& a, const Plan& plan, uint32_t memory)
      : a_(a), plan_(plan), memory_(memory), cluster_(plan.across * plan.down), rank_(blockIdx.x & (cluster_ - 1)) {
    if (threadIdx.x < plan.stages) {
      filled(threadIdx.x).initialise(kLoaders), drained(threadIdx.x).initialise(cluster_ * 4 * plan.groups);
      publish_to_wgmma();
    }
    cluster_ > 1 ? sync_cluster() : __syncthreads();
  }

  __device__ __forceinline__ void run(const Maps& maps) {
    const int loader = uniform(threadIdx.x / 32) - 4 * plan_.groups;
    loader < 0 ? multiply() : load(maps, loader);
    if (cluster_ > 1) sync_cluster();  // The other blocks may still be writing to this one's barriers.
  }

 private:
  // wgmma reads 64 rows of x however few there are. The weights come after them, so that it stays inside the block's
  // memory, and what it makes of those is not written.
  __device__ Panel x(int stage, int panel) const {
    return {memory_ + (stage * kPanels + panel) * plan_.x_rows * kRowBytes};
  }
  __device__ Panel weights(int stage, int panel) const {
    return {x(plan_.stages, 0).base + (stage * kPanels + panel) * kColumns * kRowBytes};
  }
  __device__ Barrier filled(int stage) const { return {weights(plan_.stages, 0).base + 16 * stage}; }
  __device__ Barrier drained(int stage) const { return {filled(stage).address + 8}; }

  __device__ void advance() {
    if (++stage_ == plan_.stages) stage_ = 0, ++lap_;
  }

  // Calls `body` with the first row and the first output of each of this block's tiles, and whether it is the last.
  template <class Body>
  __device__ __forceinline__ void each_tile(const Body& body) const {
    const int items = plan_.row_tiles * plan_.column_tiles, step = gridDim.x / cluster_;
#pragma unroll 1
    for (int item = blockIdx.x / cluster_; item < items; item += step) {
      const int top = item / (plan_.band * plan_.column_tiles) * plan_.band, inside = item - top * plan_.column_tiles;
      const int height = min(plan_.band, plan_.row_tiles - top);
      const int down = (top + inside % height) * plan_.down + (rank_ & (plan_.down - 1));
      const int across = inside / height * plan_.across + (rank_ & (plan_.across - 1));
      body(down * plan_.groups * kGroupRows, across * (kColumns >> a_.gated), item + step >= items);
    }
  }

  __device__ void copy(uint32_t to, const CUtensorMap& map, int input, int row, bool to_all, uint64_t policy) const {
#define PINION_BULK_COPY(KIND, MASK)                                                                             \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" KIND                \
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4]" MASK ", %6;" ::"r"(to),                              \
               "l"(&map), "r"(input), "r"(row), "r"(filled(stage_).address), "h"(uint16_t((1 << cluster_) - 1)), \
               "l"(policy)                                                                                       \
               : "memory")
    if (to_all) {
      PINION_BULK_COPY(".multicast::cluster", ", %5");
    } else {
      PINION_BULK_COPY("", "");
    }
#undef PINION_BULK_COPY
  }

  // Starting a copy takes a warp longer than a narrow tile takes to use it. So x has a warp, and so has each half of
  // the weights. When gated, the second half has the partners of the first.
  __device__ __forceinline__ void load(const Maps& maps, int part) {
    const bool is_x = part == 2, to_all = is_x ? plan_.across > 1 : plan_.down > 1;
    const bool fetches = is_x || !to_all || part == rank_;
    const CUtensorMap& map = is_x ? maps.x : maps.weight;
    const int lane = threadIdx.x % 32, rows = is_x ? plan_.fetched_rows : kColumns / 2;
    const int skipped = is_x ? (rank_ & (plan_.across - 1)) * (rows / plan_.across) : part * rows;
    const int pitch = (is_x ? plan_.x_rows : kColumns) * kRowBytes;
    const uint32_t first = (is_x ? x(0, 0) : weights(0, 0)).base + skipped * kRowBytes;
    uint64_t policy;
    if (!is_x && plan_.row_tiles == 1) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    if (lane == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    bool waited = false;
    each_tile([&](int first_row, int first_output, bool) {
      const int top = is_x ? first_row + skipped : first_output + (a_.gated ? part * a_.outputs : skipped);
      if (!waited) {
        for (int r = top + lane; !is_x && plan_.prefetch_bytes && r < min(top + rows, a_.outputs << a_.gated);
             r += 32) {
          prefetch(row<T>(a_.weight, r), plan_.prefetch_bytes);
        }
        await_previous_kernel();
        waited = true;
      }
      if (lane == 0) {
#pragma unroll 1
        for (int input = 0; input < a_.inputs; input += kPanels * kPanel, advance()) {
          drained(stage_).await(lap_ - 1);
          filled(stage_).arrive_expecting(kPanels * rows * kRowBytes);
#pragma unroll 1
          for (int panel = 0; fetches && panel < kPanels; ++panel) {
            copy(first + (stage_ * kPanels + panel) * pitch, map, input + panel * kPanel, top, to_all, policy);
          }
        }
      }
      __syncwarp();
    });
  }

  __device__ __forceinline__ void multiply() {
    const int lane = threadIdx.x % 32, own_row = uniform(threadIdx.x / kGroupThreads) * kGroupRows;
    const auto release = [&](int stage) {
      if (lane < cluster_) drained(stage).arrive_in(lane);
    };
    await_previous_kernel();
    each_tile([&](int first_row, int first_output, bool last) {
      float sums[kColumns / 8][4] = {};
      pin(sums);
      int previous = -1;
#pragma unroll 1
      for (int input = 0; input < a_.inputs; input += kPanels * kPanel, previous = stage_, advance()) {
        const Panel left{x(stage_, 0).base + own_row * kRowBytes}, right = weights(stage_, 0);
        filled(stage_).await(lap_);
        begin_products();
#pragma unroll
        for (int step = 0; step < 4 * kPanels; ++step) {
          const int panel = step / 4, byte = step % 4 * 32;
          multiply_transposed<T>(sums, descriptor(left, panel * plan_.x_rows * kRowBytes + byte),
                                 descriptor(right, panel * kColumns * kRowBytes + byte), true);
        }
        commit_products();
        await_products<1>();
        if (previous >= 0) release(previous);
      }
      await_products<0>();
      pin(sums);
      release(previous);
      // No sooner, so that the next product's prefetch falls in the gap after this one.
      if (last) admit_next_kernel();
      const int top = first_row + own_row + threadIdx.x / 32 % 4 * 16;
      if (top < a_.rows) finish(sums, top, first_output);
    });
  }

  __device__ __forceinline__ void finish(float (&sums)[kColumns / 8][4], int top, int first_output) const {
    constexpr int kHalf = kColumns / 16;
    if (const T* bias = static_cast<const T*>(a_.bias)) {
#pragma unroll
      for (int i = 0; i < 4 * kHalf; ++i) {
        const int output = first_output + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const float term = widen(bias[min(output, a_.outputs - 1)]);
        sums[i / 2][i % 2] += term, sums[i / 2][i % 2 + 2] += term;
      }
    }
    const auto gate = [&](Activation kind) {
#pragma unroll
      for (int i = 0; i < 4 * kHalf; ++i) {
        sums[i / 4][i % 4] = activate(kind, sums[i / 4][i % 4]) * sums[kHalf + i / 4][i % 4];
      }
    };
    // The tensor cores wait meanwhile, so the usual gate has its own code.
    if (a_.gated) a_.activation == Activation::Silu ? gate(Activation::Silu) : gate(a_.activation);

    // Each thread of a quad gets 8 neighbouring outputs, of one of its two rows.
    const int quad_lane = threadIdx.x % 4, r = top + threadIdx.x % 32 / 4 + quad_lane / 2 * 8;
    T* const out = static_cast<T*>(a_.out) + int64_t{r} * a_.outputs;
#pragma unroll
    for (int g = 0; g < 2 * kHalf; g += 2) {
      if (g == kHalf && a_.gated) break;
      const auto pair = [&](int i) { return narrow_pair<T>(sums[g + i % 2][i & 2], sums[g + i % 2][(i & 2) + 1]); };
      const uint4 chunk = transpose_in_quad({pair(0), pair(1), pair(2), pair(3)});
      const int output = first_output + (g + quad_lane % 2) * 8;
      if (r < a_.rows && output < a_.outputs) store(out + output, chunk, a_.outputs - output);
    }
  }

  __device__ __forceinline__ void store(T* to, uint4 chunk, int room) const {
    if (a_.outputs % 8 == 0) return void(*reinterpret_cast<uint4*>(to) = chunk);
#pragma unroll 1
    for (int i = 0; i < min(room, 8); ++i) {
      to[i] = T(uint16_t(__byte_perm(i < 4 ? chunk.x : chunk.z, i < 4 ? chunk.y : chunk.w, i % 4 * 0x22 + 0x10)));
    }
  }

  const ProductArgs& a_;
  const Plan& plan_;
  const uint32_t memory_;
  const int cluster_, rank_;
  int stage_ = 0, lap_ = 0;
};

template <class T, int kColumns>
__global__ void __launch_bounds__(kMostThreads, 1)
    linear_kernel(const __grid_constant__ Maps maps, const ProductArgs a, const Plan plan) {
  extern __shared__ __align__(1024) char swizzled[];
  Block<T, kColumns>(a, plan, shared_address(swizzled)).run(maps);
}

#else

// Other builds hold a placeholder, which the host tells from the real kernel by its thread limit.
template <class T, int kColumns>
__global__ void __launch_bounds__(32) linear_kernel(const __grid_constant__ Maps, const ProductArgs, const Plan) {
  __trap();
}

#endif

template <class T, int kColumns>
void start(const Queue& queue, const ProductArgs& a, const Tiling& tiling) {
  Plan plan{tiling};
  const int height = plan.groups * kGroupRows, cluster = plan.across * plan.down;
  plan.x_rows = min(height, divide_up(a.rows, 8 * plan.across) * 8 * plan.across);
  plan.fetched_rows = plan.across > 1 ? plan.x_rows : min(plan.x_rows, a.rows);  // Rows past the end are slow to zero.
  plan.row_tiles = divide_up(a.rows, height * plan.down), plan.band = kBand / (height * plan.down);
  plan.column_tiles = divide_up(a.outputs, (kColumns >> a.gated) * plan.across);
  // A stage has two barriers.
  const int stage_bytes = panels_in_a_stage(kColumns) * (plan.x_rows + kColumns) * kRowBytes + 16;
  plan.stages = device_attribute(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin) / stage_bytes;
  const int blocks = cluster * min(plan.row_tiles * plan.column_tiles, multiprocessors(queue) / cluster);
  plan.prefetch_bytes = min(2 * a.inputs, tiling.prefetch_bytes / (blocks * kColumns) & -kRowBytes);

  check(cudaSetDevice(queue.device));  // The driver makes the maps, and a new thread has no context yet.
  const auto map = [&](const Rows& rows, int count, int box) {
    return map_tensor(rows.data, {uint64_t(a.inputs), uint64_t(count)}, {uint64_t(2 * rows.stride)},
                      {kPanel, uint32_t(box)}, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  };
  const Maps maps{map(a.x, a.rows, plan.fetched_rows / plan.across), map(a.weight, a.outputs << a.gated, kColumns / 2)};
  launch_clusters<linear_kernel<T, kColumns>, kAllSharedBytes>(
      queue, blocks, cluster, plan.groups * kGroupThreads + 32 * kLoaders, plan.stages * stage_bytes, maps, a, plan);
}

inline void start(const Queue& queue, const ProductArgs& a, const Tiling& tiling) {
  with_16_bit_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    if (tiling.columns == 32) return start<T, 32>(queue, a, tiling);
    if (tiling.columns == 64) return start<T, 64>(queue, a, tiling);
    tiling.columns == 128 ? start<T, 128>(queue, a, tiling) : start<T, 256>(queue, a, tiling);
  });
}

// The widest tiles that give most multiprocessors one. The rest was measured on an H100.
inline Tiling choose(const Queue& queue, const ProductArgs& a) {
  const bool few = a.rows <= 16, tall = a.rows > kGroupRows;
  const int row_tiles = divide_up(a.rows, 2 * kGroupRows), narrowest = few || tall ? 64 : 32;
  int columns = tall ? 256 : 128;
  const auto tiles = [&] { return int64_t{row_tiles} * divide_up(a.outputs << a.gated, columns); };
  while (columns > narrowest && 10 * tiles() < 7 * multiprocessors(queue)) columns /= 2;
  if (!tall) return {columns, 1, few ? 1 : 2, 1, columns <= 64 ? kPrefetchBytes : 0};
  if (columns < 256) return {2 * columns, 1, 1, 2, 0};
  return {columns, 2, row_tiles % 2 ? 2 : 1, row_tiles % 2 ? 1 : 2, 0};
}

__global__ void list_tiles_kernel(ExpertTile* tiles, int rows, int tile_rows) {
  await_previous_kernel();
  const int start = blockIdx.x * tile_rows;
  tiles[blockIdx.x] = {0, start, min(tile_rows, rows - start)};
}

template <class T>
__global__ void add_bias_kernel(const ProductArgs a) {
  join_queue();
  T* const out = static_cast<T*>(a.out) + int64_t{blockIdx.x} * a.outputs;
  for (int i = threadIdx.x; i < a.outputs; i += blockDim.x) {
    out[i] = narrow<T>(widen(out[i]) + widen(static_cast<const T*>(a.bias)[i]));
  }
}

}  // namespace ordered

void ordered_linear(const Queue& queue, const ProductArgs& a, Scratch& scratch) {
  using namespace ordered;
  if (a.dtype != DType::Float32 && a.inputs > 0 && Alignment(a.dtype).holds(a.x, a.weight) &&
      prepare<linear_kernel<Half, 32>, kAllSharedBytes>(queue).max_threads >= kMostThreads) {
    return start(queue, a, choose(queue, a));
  }
  const int tile_rows = min(a.rows, kTallTile), count = divide_up(a.rows, tile_rows);
  auto* tiles = reinterpret_cast<ExpertTile*>(scratch.floats(count * sizeof(ExpertTile) / sizeof(float)));
  launch<list_tiles_kernel>(queue, count, 1, tiles, a.rows, tile_rows);
  const Grouping grouping{a.dtype, a.out, a.x, nullptr, tiles, a.rows, a.rows, count, 1, a.outputs << a.gated};
  grouped_linear(queue, {grouping, a.weight.data, a.inputs, a.outputs, tile_rows, a.gated, a.activation, INFINITY});
  if (a.bias) with_type(a.dtype, [&](auto type) { launch<add_bias_kernel<decltype(type)>>(queue, a.rows, 256, a); });
}

}  // namespace pinion::cuda
