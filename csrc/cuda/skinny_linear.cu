// A matrix product with a few rows, which is bound by reading the weights once.
//
// A block takes 16 rows of the weights as the left operand of mma. Its warps take steps of the inputs in turn, each
// through a pipeline of its own. A dot product does not care about the order of its terms, so any 16 bytes of a row
// serve as a thread's operands, as long as it takes the same ones from x.
//
// The weights pass through shared memory because loads to registers wait in L1. That stays as small as the attention
// kernel made it for as long as kernels overlap, and then cannot hold enough of them to keep the memory busy.
#include "cuda/activation.cuh"
#include "cuda/async_copy.cuh"
#include "cuda/barriers.cuh"
#include "cuda/mma.cuh"

namespace pinion::cuda {

constexpr int kSkinnyWarps = 8;
constexpr int kSkinnyStages = 2, kSkinnyStep = 128;
constexpr int kChunks = kSkinnyStep / 8;  // Of 16 bytes, in a step of one row.
constexpr int kSkinnyBlocksEach = 3;      // That fit a multiprocessor, on the GPUs that prefetch.
// The first is about what memory delivers between two products. More than the second gains nothing.
constexpr int kPrefetchBytes = 6 << 20, kMostPrefetchBytes = 14 << 20;
constexpr int kPieceBytes = 256, kBytesACycle = 1300;  // A little less than an H100's memory delivers.

using SkinnyRing = uint4[kSkinnyStages][16][kChunks];

// In bytes of each row. After the first, a piece follows each time that memory can have delivered one.
struct Pacing {
  int first, most, piece, cycles_a_piece;
};

// Whether its first phase has, without waiting.
__device__ inline bool has_completed(const Barrier& barrier) {
  uint32_t completed;
  asm volatile(
      "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], 0;\nselp.u32 %0, 1, 0, done;\n}"
      : "=r"(completed)
      : "r"(barrier.address)
      : "memory");
  return completed;
}

// Fetches a row's start into L2 until the kernel before has ended, which only a warp that waits for it can tell. After
// attention that takes long, and memory would be idle. Asking for it all at once would delay that kernel's own loads.
__device__ inline void prefetch_while_waiting(const char* row, const Pacing& plan) {
#if __CUDA_ARCH__ >= 900
  __shared__ uint64_t memory;
  const Barrier ended{shared_address(&memory)};
  if (threadIdx.x < 16 && plan.first > 0) prefetch(row, plan.first);
  if (plan.most > plan.first) {
    if (threadIdx.x == 0) ended.initialise(1);
    __syncthreads();
    if (threadIdx.x < 16) {
      const uint32_t start = clock();
      for (int pieces = plan.first / plan.piece; (pieces + 1) * plan.piece <= plan.most && !has_completed(ended);) {
        if (uint32_t(clock()) - start >= pieces * plan.cycles_a_piece)
          prefetch(row + pieces++ * plan.piece, plan.piece);
      }
    }
    __syncwarp();
    await_previous_kernel();
    if (threadIdx.x == 32) ended.arrive();
  }
#endif
  await_previous_kernel();
}

// `kTiles` is the number of groups of 8 rows in x. With `kRagged`, the last step may be short.
template <class T, int kTiles, bool kRagged>
__global__ void __launch_bounds__(kSkinnyWarps * 32) skinny_linear_kernel(const ProductArgs a, const Pacing plan) {
  extern __shared__ __align__(128) SkinnyRing rings[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quad = lane / 4, quad_lane = lane % 4;
  const auto slot = [&](int stage, int r, int chunk) -> uint4& {
    return rings[warp][stage][r][chunk ^ r % 2 * 4];  // Spread over the banks.
  };
  // The upper 8 of a gated block's rows are the partners of the lower 8.
  const int width = a.gated ? 8 : 16;
  const auto weight_row = [&](int r) {
    return min(blockIdx.x * width + (r & (width - 1)), a.outputs - 1) + (r >= width ? a.outputs : 0);
  };
  const uint4 *sources[8], *x[kTiles];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sources[i] = reinterpret_cast<const uint4*>(row<T>(a.weight, weight_row(2 * i + lane / kChunks))) + lane % kChunks;
  }
  for (int t = 0; t < kTiles; ++t)
    x[t] = reinterpret_cast<const uint4*>(row<T>(a.x, min(8 * t + quad, a.rows - 1))) + quad_lane;
  const int chunks = a.inputs / 8, steps = divide_up(chunks, kChunks);
  const auto load = [&](int stage, int step) {
    if (step < steps) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        stream_16_bytes(shared_address(&slot(stage, 2 * i + lane / kChunks, lane % kChunks)),
                        sources[i] + step * kChunks, !kRagged || step * kChunks + lane % kChunks < chunks);
      }
    }
    commit_copies();
  };

  prefetch_while_waiting(reinterpret_cast<const char*>(row<T>(a.weight, weight_row(threadIdx.x % 16))), plan);
  for (int stage = 0; stage < kSkinnyStages; ++stage) load(stage, warp + stage * kSkinnyWarps);

  float sums[kTiles][4] = {};
#pragma unroll 1
  for (int step = warp, stage = 0; step < steps; step += kSkinnyWarps, stage = (stage + 1) % kSkinnyStages) {
    uint4 xs[kChunks / 4][kTiles];
#pragma unroll
    for (int i = 0; i < kChunks / 4 * kTiles; ++i) {
      const int chunk = step * kChunks + i / kTiles * 4;
      xs[i / kTiles][i % kTiles] = !kRagged || chunk + quad_lane < chunks ? x[i % kTiles][chunk] : uint4{};
    }
    await_copies<kSkinnyStages - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks / 4; ++i) {
      const uint4 low = slot(stage, quad, 4 * i + quad_lane), high = slot(stage, quad + 8, 4 * i + quad_lane);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma<T>(sums[t], {low.x, high.x, low.y, high.y}, xs[i][t].x, xs[i][t].y);
        mma<T>(sums[t], {low.z, high.z, low.w, high.w}, xs[i][t].z, xs[i][t].w);
      }
    }
    __syncwarp();
    load(stage, step + kSkinnyStages * kSkinnyWarps);
  }
  // No sooner, so that the next product's prefetch falls in the gap after this one.
  admit_next_kernel();

  const auto partial = [&](int w, int token, int r) -> float& {
    return reinterpret_cast<float*>(rings[w])[token * 16 + r];
  };
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i)
    partial(warp, i / 4 * 8 + 2 * quad_lane + i % 2, quad + i % 4 / 2 * 8) = sums[i / 4][i % 4];
  __syncthreads();
  static_assert(kSkinnyWarps * 32 >= kMaxSkinnyRows * 16);
  const int token = threadIdx.x / 16, r = threadIdx.x % 16, output = blockIdx.x * width + r;
  if (token >= a.rows || r >= width || output >= a.outputs) return;
  const auto total = [&](int r) {
    float sum = a.bias ? widen(static_cast<const T*>(a.bias)[weight_row(r)]) : 0;
#pragma unroll
    for (int w = 0; w < kSkinnyWarps; ++w) sum += partial(w, token, r);
    return sum;
  };
  const float y = a.gated ? activate(a.activation, total(r)) * total(r + 8) : total(r);
  static_cast<T*>(a.out)[int64_t{token} * a.outputs + output] = narrow<T>(y);
}

void skinny_linear(const Queue& queue, const ProductArgs& a) {
  constexpr int kSharedBytes = kSkinnyWarps * sizeof(SkinnyRing), kThreads = kSkinnyWarps * 32;
  const int blocks = divide_up(a.outputs, a.gated ? 8 : 16),
            resident = min(blocks, kSkinnyBlocksEach * multiprocessors(queue));
  const auto of_a_row = [&](int bytes) { return min(2 * a.inputs, bytes / (16 * resident) & -kPieceBytes); };
  const Pacing plan{of_a_row(kPrefetchBytes), of_a_row(kMostPrefetchBytes), kPieceBytes,
                    kPieceBytes * 16 * resident / kBytesACycle};
  with_16_bit_type(a.dtype, [&](auto type) {
    const auto start = [&](auto ragged) {
      using T = decltype(type);
      constexpr bool kRagged = decltype(ragged)::value;
      a.rows <= 8 ? launch<skinny_linear_kernel<T, 1, kRagged>, kSharedBytes>(queue, blocks, kThreads, a, plan)
                  : launch<skinny_linear_kernel<T, 2, kRagged>, kSharedBytes>(queue, blocks, kThreads, a, plan);
    };
    a.inputs % kSkinnyStep ? start(std::true_type{}) : start(std::false_type{});
  });
}

}  // namespace pinion::cuda
