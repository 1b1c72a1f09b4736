// An adapter's term, in two kernels: `reduce` multiplies by the down matrices, and `expand` by the up ones.
//
// Both take tiles of 16 consecutive rows as the left operand of mma, once for each adapter that the tile holds, and
// keep only that adapter's rows of the result. So any order of rows is right, rows that are sorted by adapter are
// fastest, and the launch depends on shapes alone. As in skinny_linear.cu, a thread's operands are whatever 16 bytes
// suit it, as long as both sides agree.
#include "cuda/mma.cuh"

namespace pinion::cuda {

constexpr int kTile = 16;  // Rows, and ranks.
constexpr int kReduceWarps = 8;
constexpr int kReduceLoads = 4;  // Of 32 inputs each, that a warp has in flight.
constexpr int kReduceStep = kReduceWarps * kReduceLoads * 32;
constexpr int kMaxSplits = 16, kInvariantSplits = 4;
constexpr int kExpandWarps = 4;
constexpr int kExpandColumns = kExpandWarps * 64;
constexpr int kPlainThreads = 256;

// What `reduce` leaves for `expand`: float32 [splits, rows, parts, rank_tiles * kTile], to be summed over the splits.
struct Reduced {
  float* data;
  int splits, rank_tiles;

  __device__ float* at(const LowRankArgs& a, int split, int token, int part) const {
    return data + ((int64_t{split} * a.rows + token) * a.parts + part) * rank_tiles * kTile;
  }
};

__device__ inline int slot_of(const LowRankArgs& a, int token) {
  const int slot = token < a.rows ? __ldcg(a.row_slots + token) : -1;
  return slot < a.slots ? slot : -1;
}

__device__ inline int rank_of(const LowRankArgs& a, int slot, int part) {
  return min(__ldcg(row<int32_t>(a.ranks, slot) + part), a.max_rank);
}

// Calls `body(slot, rows)` for this block's share of its tile's adapters. Bit i of `rows` is set if row i has that one.
template <class Body>
__device__ void for_adapters(const LowRankArgs& a, const Body& body) {
  const int lane = threadIdx.x % 32, mine = lane < kTile ? slot_of(a, blockIdx.y * kTile + lane) : -1;
  unsigned left = __ballot_sync(kWholeWarp, mine >= 0);
#pragma unroll 1
  for (int skip = blockIdx.z; left; skip = (skip ? skip : gridDim.z) - 1) {
    const int slot = __shfl_sync(kWholeWarp, mine, __ffs(left) - 1);
    const unsigned rows = __ballot_sync(kWholeWarp, mine == slot);
    left &= ~rows;
    if (skip == 0) body(slot, rows);
  }
}

__device__ inline void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

template <class T>
__device__ uint4 load_if(bool wanted, const T* from) {
  return wanted ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

// A block takes 16 ranks of one part, and one split of the inputs.
template <class T>
__global__ void __launch_bounds__(kReduceWarps * 32)
    reduce_kernel(const __grid_constant__ LowRankArgs a, const Reduced out) {
  __shared__ float partials[kReduceWarps][kTile * kTile];
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const int part = blockIdx.x % a.parts, split = blockIdx.x / a.parts % out.splits;
  const int first_rank = blockIdx.x / a.parts / out.splits * kTile, first_token = blockIdx.y * kTile;
  const int first_input = split * kReduceStep + warp * kReduceLoads * 32;
  const auto weights = [&](int slot, int r) {
    return row<T>(a.down, slot) + (int64_t{part} * a.max_rank + first_rank + r) * a.inputs;
  };

  // A decode's time goes into waiting for one load after another, so the rank and the first weights come together.
  // The slots may not be written yet, which would only waste the prefetch.
  if (gridDim.y == 1 && first_rank == 0) {
    for_adapters(a, [&](int slot, unsigned) {
      const int r = threadIdx.x % kTile, input = first_input + threadIdx.x % 32 / kTile * 64;
      if (r < a.max_rank && input < a.inputs) prefetch_line(weights(slot, r) + input);
      if (threadIdx.x == 0) prefetch_line(row<int32_t>(a.ranks, slot));
    });
  }
  // In this order, so that `expand` starts only once all but this kernel's results can be read.
  await_previous_kernel();
  admit_next_kernel();

  for_adapters(a, [&](int slot, unsigned rows) {
    const int ranks = rank_of(a, slot, part) - first_rank;
    if (ranks <= 0) return;
    float sums[2][4] = {};
#pragma unroll 1
    for (int start = first_input; start < a.inputs; start += out.splits * kReduceStep) {
      uint4 x[kReduceLoads][2], w[kReduceLoads][2];
#pragma unroll
      for (int i = 0; i < 2 * kReduceLoads; ++i) {
        const int input = start + i / 2 * 32 + quad_lane * 8, r = quad + i % 2 * 8;
        x[i / 2][i % 2] = load_if(input < a.inputs && rows >> r & 1, row<T>(a.x, first_token + r) + input);
        w[i / 2][i % 2] = load_if(input < a.inputs && r < ranks, weights(slot, r) + input);
      }
#pragma unroll
      for (int i = 0; i < 2 * kReduceLoads; ++i) {
        const uint4 low = x[i / 2][0], high = x[i / 2][1], b = w[i / 2][i % 2];
        mma<T>(sums[i % 2], {low.x, high.x, low.y, high.y}, b.x, b.y);
        mma<T>(sums[i % 2], {low.z, high.z, low.w, high.w}, b.z, b.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      partials[warp][(quad + i % 4 / 2 * 8) * kTile + i / 4 * 8 + 2 * quad_lane + i % 2] = sums[i / 4][i % 4];
    __syncthreads();
    static_assert(kReduceWarps * 32 == kTile * kTile);
    if (const int token = threadIdx.x / kTile; rows >> token & 1) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kReduceWarps; ++w) sum += partials[w][threadIdx.x];
      out.at(a, split, first_token + token, part)[first_rank + threadIdx.x % kTile] = sum;
    }
    __syncthreads();
  });
}

// A warp takes 64 columns of one part, as 8 chunks of 8. Its j-th mma makes element j of every chunk.
template <class T>
__global__ void __launch_bounds__(kExpandWarps * 32)
    expand_kernel(const __grid_constant__ LowRankArgs a, const Reduced in) {
  using P = Pack<T, 8>;
  admit_next_kernel();
  const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4, first_token = blockIdx.y * kTile;
  int part = 0, block = blockIdx.x;
  for (int blocks; block >= (blocks = divide_up(a.bounds[part + 1] - a.bounds[part], kExpandColumns)); ++part)
    block -= blocks;
  const int begin = a.bounds[part] + block * kExpandColumns + threadIdx.x / 32 * 64, end = a.bounds[part + 1];
  // In this order of chunks, a quad's results are adjacent in y.
  const int weight_column = begin + (quad / 2 + quad % 2 * 4) * 8;

  for_adapters(a, [&](int slot, unsigned rows) {
    const int rank = rank_of(a, slot, part);
    if (rank <= 0) return;
    const auto column = [&](int i) { return begin + (quad_lane + i % 2 * 4) * 8; };
    const auto ours = [&](int i) { return rows >> (quad + i / 2 * 8) & 1 && column(i) < end; };
    const auto place = [&](int i) { return row<T>(a.y, first_token + quad + i / 2 * 8) + column(i); };
    float sums[8][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 bits = ours(i) ? __ldcg(reinterpret_cast<const uint4*>(place(i))) : uint4{};
      const P y{{bits.x, bits.y, bits.z, bits.w}};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j][i] = y[j];
    }
#pragma unroll 1
    for (int first_rank = 0; first_rank < rank; first_rank += kTile) {
      const int r = first_rank + 4 * quad_lane;
      uint32_t w[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* from = row<T>(a.up, slot) + (r + i) * a.up_stride + weight_column;
        const uint4 bits = r + i < rank && weight_column < end ? __ldcg(reinterpret_cast<const uint4*>(from)) : uint4{};
        w[i][0] = bits.x, w[i][1] = bits.y, w[i][2] = bits.z, w[i][3] = bits.w;
      }
      await_previous_kernel();
      uint32_t left[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float4 sum{};
        if (const int token = quad + half * 8; rows >> token & 1) {
#pragma unroll 4
          for (int split = 0; split < in.splits; ++split) {
            const float4 more = *reinterpret_cast<const float4*>(in.at(a, split, first_token + token, part) + r);
            sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
          }
        }
        left[half] = narrow_pair<T>(sum.x, sum.y), left[half + 2] = narrow_pair<T>(sum.z, sum.w);
      }
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const unsigned halves = j % 2 ? 0x7632 : 0x5410;
        mma<T>(sums[j], left, __byte_perm(w[0][j / 2], w[1][j / 2], halves),
               __byte_perm(w[2][j / 2], w[3][j / 2], halves));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (ours(i)) *reinterpret_cast<P*>(place(i)) = P::of([&](int j) { return sums[j][i]; });
    }
  });
  // Also with nothing to add, since the next kernel takes this one's end for that of all before it.
  await_previous_kernel();
}

// For float32, and tensors off the 16-byte grid. A block takes one part of one row.
template <class T>
__global__ void plain_low_rank_kernel(const __grid_constant__ LowRankArgs a) {
  __shared__ float reduced[kMaxRank];
  join_queue();
  const int token = blockIdx.x, part = blockIdx.y, slot = slot_of(a, token);
  const int rank = slot < 0 ? 0 : rank_of(a, slot, part);
  if (rank <= 0) return;
  for (int r = threadIdx.x / 32; r < rank; r += kPlainThreads / 32) {
    const T* down = row<T>(a.down, slot) + (int64_t{part} * a.max_rank + r) * a.inputs;
    float sum = 0;
    for (int i = threadIdx.x % 32; i < a.inputs; i += 32) sum += widen(row<T>(a.x, token)[i]) * widen(down[i]);
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 == 0) reduced[r] = sum;
  }
  __syncthreads();
  for (int column = a.bounds[part] + threadIdx.x; column < a.bounds[part + 1]; column += kPlainThreads) {
    float sum = 0;
    for (int r = 0; r < rank; ++r) sum += reduced[r] * widen(row<T>(a.up, slot)[r * a.up_stride + column]);
    T& y = row<T>(a.y, token)[column];
    y = narrow<T>(widen(y) + sum);
  }
}

static int clamp(int64_t value, int low, int high) { return value < low ? low : value > high ? high : value; }

void low_rank(const Queue& queue, const LowRankArgs& a, Scratch& scratch) {
  constexpr int kMaxGridHeight = 65535;
  const int tiles = divide_up(a.rows, kTile);
  if (a.dtype == DType::Float32 || tiles > kMaxGridHeight ||
      !Alignment(a.dtype).holds(a.x, a.y, a.down, a.up, a.up_stride, a.inputs, a.bounds[1], a.bounds[2], a.bounds[3])) {
    return with_type(a.dtype, [&](auto type) {
      launch<plain_low_rank_kernel<decltype(type)>>(queue, dim3(a.rows, a.parts), kPlainThreads, a);
    });
  }
  // A few tiles leave the GPU idle, so their inputs are split over blocks, and so are their adapters.
  const int depth = clamp(clamp(divide_up(16, tiles), 1, a.slots), 1, clamp(a.rows, 1, 4));
  const int useful = clamp(divide_up(a.inputs, kReduceStep), 1, kMaxSplits);
  const int wanted = a.invariant ? kInvariantSplits : 2 * multiprocessors(queue) / (tiles * a.parts);
  Reduced reduced{nullptr, clamp(wanted, 1, useful), divide_up(a.max_rank, kTile)};
  const int reducers = reduced.splits * a.parts * reduced.rank_tiles;
  reduced.data = scratch.floats(int64_t{a.rows} * reducers * kTile);
  int expanders = 0;
  for (int part = 0; part < a.parts; ++part)
    expanders += divide_up(a.bounds[part + 1] - a.bounds[part], kExpandColumns);
  with_16_bit_type(a.dtype, [&](auto type) {
    launch<reduce_kernel<decltype(type)>>(queue, dim3(reducers, tiles, depth), kReduceWarps * 32, a, reduced);
    launch<expand_kernel<decltype(type)>>(queue, dim3(expanders, tiles, depth), kExpandWarps * 32, a, reduced);
  });
}

}  // namespace pinion::cuda
