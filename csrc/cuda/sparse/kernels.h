// The kernels behind engine/native/sparse.py and streams.py, whose plain forms say what they compute. All take 16-bit
// types only.
#pragma once

#include "cuda/kernels.h"

namespace pinion::cuda {

// Those two files know these too.
constexpr int kMaxIndexHeads = 32, kMaxIndexSize = 128;
constexpr int kSizeStep = 32;  // The size of a head must be a multiple of this.
constexpr int kStreams = 4;
enum class Rounding { None, Fp8, Mxfp4, Nvfp4 };

constexpr int kMixingLogits = kStreams * (kStreams + 2);

// [blocks, 1 << shift, size], with strides in elements.
struct Entries {
  const uint16_t* data;
  int64_t block_stride, entry_stride;
  int shift;

  __host__ __device__ const uint16_t* at(int slot) const {
    return data + (slot >> shift) * block_stride + (slot & ((1 << shift) - 1)) * entry_stride;
  }
};

// `count` slots for each row.
struct SlotList {
  Entries entries;
  const int32_t* slots;
  int count;
};

struct RotationArgs {
  DType dtype;
  Rows x;
  const float* turns;  // [rows, pairs, 2]
  int rows, heads, size, pairs;
  bool undo;
  Rounding rounding;
};

struct SparseAttentionArgs {
  DType dtype;
  Rows queries;
  const float* sinks;
  SlotList near, far;
  int rows, heads, size;
  float scale;
};

// `candidates` may be null.
struct IndexArgs {
  DType dtype;
  float* out;
  Rows queries, weights;
  Entries keys;
  const int32_t *table, *sequences, *visible, *candidates;
  int64_t table_stride;
  int sequence_stride, candidate_count, block;
  int rows, heads, size, columns;
};

// `products` is [rows, terms, kMixingLogits].
struct MixArgs {
  DType dtype;
  Rows streams, result, out;
  float* shares;
  const float *products, *bias;
  int rows, size, terms, iterations;
  float norm_eps, eps;
};

void rotate_and_round(const Queue&, const RotationArgs&);
void sparse_attention(const Queue&, const SparseAttentionArgs&);
void index_scores(const Queue&, const IndexArgs&);
void mix_streams(const Queue&, const MixArgs&);

}  // namespace pinion::cuda
