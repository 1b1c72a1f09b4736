// The CUDA kernels' entry points. Kernel files are parsed once for each architecture, so they include neither torch
// nor any large standard header.
#pragma once

#include <cuda_runtime_api.h>

#include "common/arguments.h"

namespace pinion::cuda {

// Where a call runs: the current device, and torch's current stream on it.
struct Queue {
  int device;
  cudaStream_t stream;
};

// A decode's keys may be shared among `count` blocks, whose results wait in `partials` to be merged.
struct Splits {
  int count;
  float* partials;
};

// Throws unless `status` is success.
void check(cudaError_t status);

void rope_cache(const Queue&, const RopeCacheArgs&);
void copy_blocks(const Queue&, const CopyArgs&);
void norm(const Queue&, const NormArgs&);
void gated_activation(const Queue&, const ActivationArgs&);

// Takes every sequence, at any dtype and alignment.
void plain_attention(const Queue&, const AttentionArgs&);

// The others need a 16-bit dtype and 16-byte alignment.
bool suits_tensor_cores(const AttentionArgs&);
int count_splits(const Queue&, const AttentionArgs&);
int64_t partial_floats(const AttentionArgs&, int splits);
void decode_attention(const Queue&, const AttentionArgs&, const Splits&);
void prefill_attention(const Queue&, const AttentionArgs&);
bool suits_hopper_prefill(const Queue&, const AttentionArgs&);
void hopper_prefill_attention(const Queue&, const AttentionArgs&);

}  // namespace pinion::cuda
