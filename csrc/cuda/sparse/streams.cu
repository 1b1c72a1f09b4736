// One hyper-connection, with a block for each row. Its first warp works out the weights between two passes over the
// row, of which the second finds it in the cache.
#include "cuda/launch.cuh"
#include "cuda/sparse/kernels.h"

namespace pinion::cuda {

static_assert(kStreams == 4, "a matrix's row is a quad of lanes");

// Over the four lanes that are `step` apart.
__device__ inline float sum_of_four(float x, int step) {
  x += __shfl_xor_sync(kWholeWarp, x, step);
  return x + __shfl_xor_sync(kWholeWarp, x, 2 * step);
}

// Each lane takes one logit: the first 16 the matrix, then the shares and the gains.
__device__ inline void mixing_weights(const MixArgs& a, float squares, float* weights) {
  constexpr int kMatrix = kStreams * kStreams;
  const int lane = threadIdx.x, index = (lane + 2 * kStreams) % kMixingLogits;
  float product = 0;
  for (int term = 0; term < a.terms; ++term) {
    product += a.products[(int64_t{a.terms} * blockIdx.x + term) * kMixingLogits + index];
  }
  const float logit = product * rsqrtf(squares / (kStreams * a.size) + a.norm_eps) + a.bias[index];
  float peak = fmaxf(logit, __shfl_xor_sync(kWholeWarp, logit, 1));
  peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 2));
  float weight = expf(logit - peak);
  weight = weight / sum_of_four(weight, 1) + a.eps;
  for (int turn = 0; turn < 2 * a.iterations - 1; ++turn) {
    weight = __fdividef(weight, sum_of_four(weight, turn % 2 ? 1 : kStreams) + a.eps);
  }
  const float sigmoid = 1 / (1 + expf(-logit));
  if (lane < kMixingLogits) weights[index] = lane < kMatrix ? weight : index < kStreams ? sigmoid + a.eps : 2 * sigmoid;
}

template <class T>
__global__ void __launch_bounds__(1024) mix_streams_kernel(const MixArgs a) {
  using P = Pack<T, 8>;
  __shared__ float warp_squares[32], weights[kMixingLogits];
  const float *shares = weights, *gains = weights + kStreams, *gives = weights + 2 * kStreams;
  const int packs = a.size / P::kSize;
  P* const streams = packed_row<P>(a.streams, blockIdx.x);
  const auto sum_over_warp = [](float x) {
    for (int step = 16; step > 0; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
    return x;
  };
  join_queue();

  float squares = 0;
  for (int column = threadIdx.x; column < packs; column += blockDim.x) {
#pragma unroll
    for (int from = 0; from < kStreams; ++from) {
      const P pack = streams[from * packs + column];
      for (int i = 0; i < P::kSize; ++i) squares += pack[i] * pack[i];
    }
  }
  squares = sum_over_warp(squares);
  if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  if (threadIdx.x < 32) {
    mixing_weights(a, sum_over_warp(threadIdx.x < blockDim.x / 32 ? warp_squares[threadIdx.x] : 0), weights);
  }
  __syncthreads();

  if (threadIdx.x < kStreams) a.shares[int64_t{kStreams} * blockIdx.x + threadIdx.x] = shares[threadIdx.x];
  for (int column = threadIdx.x; column < packs; column += blockDim.x) {
    const P result = packed_row<P>(a.result, blockIdx.x)[column];
    P old[kStreams];
    float collapsed[P::kSize] = {};
#pragma unroll
    for (int from = 0; from < kStreams; ++from) old[from] = streams[from * packs + column];
#pragma unroll
    for (int to = 0; to < kStreams; ++to) {
      const P mixed = P::of([&](int i) {
        float sum = gains[to] * result[i];
        for (int from = 0; from < kStreams; ++from) sum += gives[from * kStreams + to] * old[from][i];
        return sum;
      });
      streams[to * packs + column] = mixed;
      for (int i = 0; i < P::kSize; ++i) collapsed[i] += shares[to] * mixed[i];
    }
    packed_row<P>(a.out, blockIdx.x)[column] = P::of([&](int i) { return collapsed[i]; });
  }
}

void mix_streams(const Queue& queue, const MixArgs& a) {
  // Small blocks let one row's loads hide another's iterations, but a few rows are done sooner by large ones.
  const int threads = min(divide_up(a.size / 8, 32) * 32, a.rows > multiprocessors(queue) ? 320 : 1024);
  with_16_bit_type(a.dtype, [&](auto type) { launch<mix_streams_kernel<decltype(type)>>(queue, a.rows, threads, a); });
}

}  // namespace pinion::cuda
