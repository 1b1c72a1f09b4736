// The CUDA kernels' entry points. Kernel files are parsed once for each architecture, so they include neither torch
// nor any large standard header.
#pragma once

#include <cuda_runtime_api.h>

#include "common/arguments.h"
#include "common/low_rank.h"

namespace pinion::cuda {

// Where a call runs: the current device, and torch's current stream on it.
struct Queue {
  int device;
  cudaStream_t stream;
  bool dependent_launch;  // Whether the driver and the user allow it.
};

Queue current_queue(int device);

// Device memory that lasts for one call's kernels.
class Scratch {
 public:
  virtual float* floats(int64_t count) = 0;
};

// engine/native/ops.py knows these too.
constexpr int kMaxSkinnyRows = 16;

// out[rows, outputs] = x[rows, inputs] times the transpose of weight, plus bias unless that is null. When `gated`,
// weight and bias have twice the outputs, and the activation of the first half multiplies the second.
struct ProductArgs {
  DType dtype;
  void* out;
  Rows x, weight;
  const void* bias;
  int rows, inputs, outputs;
  bool gated;
  Activation activation;
};

// Throws unless `status` is success.
void check(cudaError_t status);

void rope_cache(const Queue&, const RopeCacheArgs&);
void copy_blocks(const Queue&, const CopyArgs&);
void norm(const Queue&, const NormArgs&);
void gated_activation(const Queue&, const ActivationArgs&);
void skinny_linear(const Queue&, const ProductArgs&);
void ordered_linear(const Queue&, const ProductArgs&, Scratch&);  // With dense weights, and no bias when gated.
void sample(const Queue&, const SampleArgs&);
void penalise(const Queue&, const PenaltyArgs&);
void score(const Queue&, const ScoreArgs&);
void low_rank(const Queue&, const LowRankArgs&, Scratch&);
void attention(const Queue&, AttentionArgs, Scratch&);

}  // namespace pinion::cuda
