// As torch's: NaN is the largest value, and the lowest index wins a tie.
#include "cuda/launch.cuh"

namespace pinion::cuda {

constexpr int kArgmaxThreads = 1024;

// An integer that orders as the float does.
__device__ inline int rank(float x) {
  const int bits = __float_as_int(x + 0.f);  // The sum turns -0 into 0, and any NaN into the largest positive one.
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}

template <class P>
__device__ int best_rank(const P& pack) {
  float best = pack[0];
#pragma unroll
  for (int i = 1; i < P::kSize; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(pack[i]));
  return rank(best);
}

// Leaves every lane with the warp's best rank, and the lowest column that has it.
__device__ inline int2 best_in_warp(int2 candidate) {
  const int best = __reduce_max_sync(kWholeWarp, candidate.x);
  return {best, __reduce_min_sync(kWholeWarp, candidate.x == best ? candidate.y : INT32_MAX)};
}

// Finds the best pack first, and only then the element in it.
template <class P>
__global__ void __launch_bounds__(kArgmaxThreads) argmax_kernel(const ArgmaxArgs a) {
  __shared__ int2 candidates[kArgmaxThreads / 32];
  join_queue();
  const P* x = packed_row<P>(a.x, blockIdx.x);
  int2 best{INT32_MIN, 0};
#pragma unroll 8
  for (int column = threadIdx.x; column < a.size / P::kSize; column += kArgmaxThreads) {
    const int candidate = best_rank(P(x[column]));
    if (candidate > best.x) best = {candidate, column};
  }
  best = best_in_warp(best);
  if (threadIdx.x % 32 == 0) candidates[threadIdx.x / 32] = best;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  best = best_in_warp(candidates[threadIdx.x]);
  const int column = best.y * P::kSize + threadIdx.x % P::kSize;
  best = best_in_warp({rank(widen(row<typename P::Element>(a.x, blockIdx.x)[column])), column});
  if (threadIdx.x == 0) a.out[blockIdx.x] = best.y;
}

void argmax(const Queue& queue, const ArgmaxArgs& a) {
  with_pack(a.dtype, Alignment(a.dtype).holds(a.x, a.size),
            [&](auto pack) { launch<argmax_kernel<decltype(pack)>>(queue, a.rows, kArgmaxThreads, a); });
}

}  // namespace pinion::cuda
