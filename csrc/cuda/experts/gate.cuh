#pragma once

#include "cuda/activation.cuh"
#include "cuda/experts/kernels.h"

namespace pinion::cuda {

__device__ inline float apply_gate(Activation kind, float limit, float gate, float other) {
  const auto below = [&](float x) { return x > limit ? limit : x; };  // Unlike fminf, this keeps NaN.
  return activate(kind, below(gate)) * -below(-below(other));
}

}  // namespace pinion::cuda
