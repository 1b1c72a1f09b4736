// Grouped products with plain weights. A block takes one tile of places and some outputs of its expert.
#include "cuda/async_copy.cuh"
#include "cuda/experts/gate.cuh"
#include "cuda/mma.cuh"

namespace pinion::cuda {

constexpr int kGroupedWarps = 4, kGroupedThreads = 32 * kGroupedWarps;
// In all before a mixture's first product, which is what memory delivers during routing, and of a row before its
// second.
constexpr int kFirstPrefetchBytes = 16 << 20, kSecondPrefetchBytes = 768;

// What the first `blocks` fetch into L2 while they wait for the kernel before: this many bytes of each row.
struct Prefetch {
  int blocks, bytes;
};

// A stage of the ring holds `kStep` inputs of `kPlaces` rows of x, and then of `kColumns` rows of the weights.
template <int kPlaces_, int kColumns_, int kStep_, int kStages_>
struct GroupedShape {
  static constexpr int kPlaces = kPlaces_, kColumns = kColumns_, kStep = kStep_, kStages = kStages_;
  static constexpr int kStageBytes = (kPlaces + kColumns) * kStep * 2, kSharedBytes = kStages * kStageBytes;
};

// Each warp takes all the places, and a quarter of the columns. When gated, eight gates and their partners alternate.
template <class T, class Shape>
__global__ void __launch_bounds__(kGroupedThreads)
    grouped_linear_kernel(const GroupedArgs a, int column_blocks, const Prefetch early) {
  constexpr int kChunks = Shape::kStep / 8, kPass = kGroupedThreads / kChunks;  // The rows that are copied at once.
  constexpr int kStrips = divide_up(Shape::kPlaces, 16), kPairs = Shape::kColumns / kGroupedWarps / 16;
  extern __shared__ __align__(128) char ring[];
  const Grouping& g = a.grouping;
  const int lane = threadIdx.x % 32, first_column = threadIdx.x / 32 * 16 * kPairs;
  const int first_output = blockIdx.x % column_blocks * (Shape::kColumns >> a.gated);
  const auto output_of = [&](int column) { return first_output + (a.gated ? column / 16 * 8 + column % 8 : column); };
  const auto slot = [&](int step, int r, int chunk) {
    return shared_address(ring) + step % Shape::kStages * Shape::kStageBytes + (r * kChunks + (chunk ^ r % 8)) * 16;
  };
  const auto weight_row = [&](int expert, int column) {
    const int r = min(output_of(column), a.outputs - 1) + (a.gated && column & 8 ? a.outputs : 0);
    return static_cast<const T*>(a.weight) + (int64_t{expert} * g.height + r) * a.inputs;
  };

  // Behind a mixture's first product the tiles are already written. Before it, a large batch gives every expert one.
  // A wrong guess only wastes a prefetch.
  const int index = blockIdx.x / column_blocks;
  if (blockIdx.x < early.blocks && blockIdx.y == 0 && threadIdx.x < Shape::kColumns) {
    const int4 guess = g.sources ? int4{index, 0, 1} : __ldcg(reinterpret_cast<const int4*>(g.tiles) + index);
    if (unsigned(guess.x) < g.experts && guess.z > 0) prefetch(weight_row(guess.x, threadIdx.x), early.bytes);
  }
  await_previous_kernel();
  admit_next_kernel();
  ExpertTile tile = g.tiles[index];
  const int done = blockIdx.y * Shape::kPlaces;
  tile.start += done, tile.count = min(tile.count - done, Shape::kPlaces);
  if (tile.count <= 0) return;

  const int own_row = threadIdx.x / kChunks, own_chunk = threadIdx.x % kChunks,
            steps = divide_up(a.inputs, Shape::kStep);
  const T *weights[Shape::kColumns / kPass], *x[Shape::kPlaces / kPass];
#pragma unroll
  for (int i = 0; i < Shape::kColumns / kPass; ++i) weights[i] = weight_row(tile.expert, own_row + i * kPass);
#pragma unroll
  for (int i = 0; i < Shape::kPlaces / kPass; ++i) {
    const int place = tile.start + min(own_row + i * kPass, tile.count - 1);
    x[i] = row<T>(g.x, g.sources ? g.sources[place] : place);
  }
  // Spare rows of x keep what was there, which reaches only outputs that are not written.
  const auto load = [&](int step) {
    const int input = step * Shape::kStep + 8 * own_chunk;
    if (step < steps) {
#pragma unroll
      for (int i = 0; i < Shape::kColumns / kPass; ++i) {
        const uint32_t to = slot(step, Shape::kPlaces + own_row + i * kPass, own_chunk);
        if (Shape::kPlaces <= kShortTile && input < a.inputs) {
          stream_16_bytes(to, weights[i] + input);
        } else {
          copy_16_bytes(to, uint64_t(weights[i] + input), input < a.inputs);
        }
      }
#pragma unroll
      for (int i = 0, r = own_row; i < Shape::kPlaces / kPass; ++i, r += kPass) {
        if (r < tile.count) copy_16_bytes(slot(step, r, own_chunk), uint64_t(x[i] + input), input < a.inputs);
      }
    }
    commit_copies();
  };

#pragma unroll
  for (int step = 0; step < Shape::kStages - 1; ++step) load(step);
  float sums[kStrips][kPairs][2][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<Shape::kStages - 2>();
    __syncthreads();
    load(step + Shape::kStages - 1);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t left[kStrips][4], right[4];
#pragma unroll
      for (int s = 0; s < kStrips; ++s)
        load_matrices(left[s], slot(step, (16 * s + lane % 16) % Shape::kPlaces, chunk + lane / 16));
#pragma unroll
      for (int p = 0; p < kPairs; ++p) {
        const int column = first_column + 16 * p + lane / 16 * 8 + lane % 8;
        load_matrices(right, slot(step, Shape::kPlaces + column, chunk + lane / 8 % 2));
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(sums[s][p][0], left[s], right[0], right[1]), mma<T>(sums[s][p][1], left[s], right[2], right[3]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kStrips * kPairs; ++i) {
    const int s = i / 2 / kPairs, p = i / 2 % kPairs, c = i % 2 * 2, r = 16 * s + 4 * c + lane / 4;
    const auto write = [&](int column, float low, float high) {
      const int output = output_of(first_column + 16 * p + column + lane % 4 * 2);
      T* const to = static_cast<T*>(g.out) + int64_t{tile.start + r} * a.outputs + output;
      if (r < tile.count && output < a.outputs) *reinterpret_cast<uint32_t*>(to) = narrow_pair<T>(low, high);
    };
    const float *first = sums[s][p][0], *second = sums[s][p][1];
    if (a.gated) {
      const auto gated = [&](int c) { return apply_gate(a.activation, a.limit, first[c], second[c]); };
      write(0, gated(c), gated(c + 1));
    } else {
      write(0, first[c], first[c + 1]), write(8, second[c], second[c + 1]);
    }
  }
}

// For float32, and for tensors off the 16-byte grid. A warp takes an output.
template <class T>
__global__ void __launch_bounds__(kGroupedThreads) plain_grouped_linear_kernel(const GroupedArgs a, int column_blocks) {
  join_queue();
  const Grouping& g = a.grouping;
  const ExpertTile tile = g.tiles[blockIdx.x / column_blocks];
  const int output = blockIdx.x % column_blocks * kGroupedWarps + threadIdx.x / 32;
  for (int place = tile.start; place < tile.start + tile.count && output < a.outputs; ++place) {
    const T* const x = row<T>(g.x, g.sources ? g.sources[place] : place);
    const auto dot = [&](int r) {
      const T* const weights = static_cast<const T*>(a.weight) + (int64_t{tile.expert} * g.height + r) * a.inputs;
      float sum = 0;
      for (int i = threadIdx.x % 32; i < a.inputs; i += 32) sum += widen(x[i]) * widen(weights[i]);
      for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
      return sum;
    };
    const float y = a.gated ? apply_gate(a.activation, a.limit, dot(output), dot(a.outputs + output)) : dot(output);
    if (threadIdx.x % 32 == 0) static_cast<T*>(g.out)[int64_t{place} * a.outputs + output] = narrow<T>(y);
  }
}

// Only blocks of the first wave have time to wait, and the others' prefetches would push needed weights out of L2.
inline Prefetch plan_prefetch(const Queue& queue, const GroupedArgs& a, int columns) {
  const Grouping& g = a.grouping;
  if (!g.sources) return {2 * multiprocessors(queue), min(2 * a.inputs, kSecondPrefetchBytes)};
  return {g.places >= 2 * g.experts ? kFirstPrefetchBytes / (2 * columns) / a.inputs : 0, 2 * a.inputs};
}

template <class Shape>
void launch_grouped(const Queue& queue, const GroupedArgs& a) {
  const int column_blocks = divide_up(a.grouping.height, Shape::kColumns);
  const dim3 grid(a.grouping.tile_count * column_blocks, divide_up(a.tile_rows, Shape::kPlaces));
  with_16_bit_type(a.grouping.dtype, [&](auto type) {
    launch<grouped_linear_kernel<decltype(type), Shape>, Shape::kSharedBytes>(
        queue, grid, kGroupedThreads, a, column_blocks, plan_prefetch(queue, a, Shape::kColumns));
  });
}

void grouped_linear(const Queue& queue, const GroupedArgs& a) {
  using Few = GroupedShape<8, 64, 256, 3>;
  using Short = GroupedShape<kShortTile, 64, 128, 4>;
  using Tall = GroupedShape<64, 128, 64, 3>;
  static_assert(Short::kSharedBytes <= kPortableSharedBytes && Tall::kSharedBytes <= kPortableSharedBytes);
  const Grouping& g = a.grouping;
  if (g.dtype != DType::Float32 && a.inputs > 0 &&
      Alignment(g.dtype).holds(g.x, g.out, a.weight, a.inputs, a.outputs)) {
    if (a.tile_rows > kShortTile) {
      return has_hopper_grouped_linear(queue) ? hopper_grouped_linear(queue, a) : launch_grouped<Tall>(queue, a);
    }
    const bool fits = Few::kSharedBytes <= device_attribute(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    return a.tile_rows <= Few::kPlaces && fits ? launch_grouped<Few>(queue, a) : launch_grouped<Short>(queue, a);
  }
  const int column_blocks = divide_up(a.outputs, kGroupedWarps);
  with_type(g.dtype, [&](auto type) {
    launch<plain_grouped_linear_kernel<decltype(type)>>(queue, g.tile_count * column_blocks, kGroupedThreads, a,
                                                        column_blocks);
  });
}

}  // namespace pinion::cuda
