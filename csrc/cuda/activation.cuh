#pragma once

#include "cuda/launch.cuh"

namespace pinion::cuda {

__device__ inline float activate(Activation kind, float x) {
  if (kind == Activation::Gelu) return 0.5f * x * (1 + erff(x * 0.707106781f));
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  const float logit = kind == Activation::Silu ? x : x * (1.59576912f + 0.0713548163f * x * x);
  return __fdividef(x, 1 + __expf(-logit));
}

}  // namespace pinion::cuda
