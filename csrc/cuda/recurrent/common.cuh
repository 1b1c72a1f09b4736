// What the kernels of Gated DeltaNet share.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/recurrent/kernels.h"

namespace pinion::cuda {

// For a prefetch. An earlier kernel may still be writing the moves, so this is only sure to be a slot.
__device__ inline int64_t guess_source(const StateMoves& m, int sequence) {
  return max(0, min(__ldcg(m.sources + sequence), m.slots - 1));
}

template <int kLanes = 32>
__device__ float sum_over_lanes(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float inverse_length(float squares) { return rsqrtf(squares + 1e-6f); }

// Where a head's numbers lie in the rows, and its gates.
template <class T>
struct Head {
  const DeltaRuleArgs& a;
  int index, key_index;

  __device__ Head(const DeltaRuleArgs& a, int index) : a(a), index(index), key_index(index / (a.heads / a.key_heads)) {}

  __device__ const T* query(int token) const { return row<T>(a.qkv, token) + key_index * a.key_size; }
  __device__ const T* key(int token) const { return query(token) + a.key_heads * a.key_size; }
  __device__ const T* value(int token) const {
    return row<T>(a.qkv, token) + 2 * a.key_heads * a.key_size + index * a.value_size;
  }
  __device__ const T* gate(int token) const { return row<T>(a.gates, token) + index * a.value_size; }
  __device__ T* out(int token) const { return row<T>(a.out, token) + index * a.value_size; }
  __device__ float* state(int64_t slot) const {
    return a.moves.states + (slot * a.heads + index) * a.key_size * a.value_size;
  }

  __device__ float strength(int token) const { return sigmoid(widen(row<T>(a.strengths, token)[index])); }
  __device__ float log_decay(int token) const {
    const float x = widen(row<T>(a.decays, token)[index]) + a.decay_bias[index];
    return -a.rates[index] * (x > 20 ? x : log1pf(expf(x)));
  }
};

}  // namespace pinion::cuda
