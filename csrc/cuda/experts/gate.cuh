#pragma once

#include "cuda/activation.cuh"
#include "cuda/experts/kernels.h"

namespace pinion::cuda {

// Unlike fminf, these keep NaN.
__device__ inline float below(float limit, float x) { return x > limit ? limit : x; }
__device__ inline float within(float limit, float x) { return -below(limit, -below(limit, x)); }

__device__ inline float apply_gate(Activation kind, float limit, float gate, float other) {
  return activate(kind, below(limit, gate)) * within(limit, other);
}

__device__ inline float apply_paired_gate(float alpha, float limit, float gate, float other) {
  gate = below(limit, gate);
  return __fdividef(gate, 1 + __expf(-alpha * gate)) * (within(limit, other) + 1);
}

}  // namespace pinion::cuda
