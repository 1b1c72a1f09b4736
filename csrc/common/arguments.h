// What the kernels of both devices receive: checked arguments, free of torch.
//
// Plain data only. Files compiled for different instruction sets share this header, and the linker
// would keep one copy of any inline function in it, possibly one that this CPU cannot run.
#pragma once

#include <cstdint>

namespace pinion {

constexpr int kMaxHeadSize = 512;
constexpr int kMaxHeads = 4096;
constexpr int kNoWindow = (1 << 30) - 1;  // No sequence is longer.

enum class DType { Float32, Float16, BFloat16 };

// Storage only: each device converts them in its own way.
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Fp8 : uint8_t {};  // E4M3.

constexpr float kLargestFp8 = 448;

// In the order of FUNCTIONS in engine/native/ops.py. Only the first three serve as gates.
enum class Activation { Silu, Gelu, GeluTanh, Sigmoid, Tanh };

// A tensor that is dense but for its first dimension, whose stride is in elements.
struct Rows {
  void* data;
  int64_t stride;
};

// The lines of an FP8 cache's coding. engine/native/ops.py says what they do.
enum CodingLine { kKeyScales, kValueScales, kKeyOffsets, kCodingLines };

// Both caches are [blocks, 1 << block_shift, kv_heads, head_size].
struct Cache {
  Rows keys, values;
  int64_t blocks;
  int block_shift;
  const void* coding;  // [kCodingLines, kv_heads, head_size] if they hold FP8, or null if they hold the call's type.
};

// The lines of a plan for shared prefixes. engine/attention/prefixes.py makes it, and says what they hold.
enum PrefixLine { kFirstMember, kMembers, kStart, kEnd, kSequence, kRecord, kOwnStart, kFirstRecord, kPrefixLines };

struct Prefixes {
  const int32_t* lines;  // [kPrefixLines, size], or null.
  int size;
  float* records;  // Room for `size` partial results of every head, which the CUDA library adds.
};

// Partial results, which the CUDA library adds. cuda/attention/rows.cuh says what a segment is.
struct Segments {
  float* records;  // [tokens, heads, slots], or null if a row's keys are not cut.
  int slots;       // With 1, a block takes all of a row's segments, and merges them as it goes.
  int sharers;     // The blocks that take turns at a row's segments.
};

struct AttentionArgs {
  DType dtype;
  Rows out, q;
  Cache cache;
  const int32_t* block_table;
  const int32_t* query_start;
  const int32_t* seq_lens;
  const float* sinks;  // One for each head, or null.
  Prefixes prefixes;
  Segments segments;
  int64_t table_stride;
  int tokens, heads, kv_heads, head_size;
  int seqs, max_blocks, num_decodes, max_query_len;
  int window;  // Never 0: kNoWindow stands for none.
  float scale, soft_cap;
  bool invariant;
};

// Serves three operators: `heads` is 0 without q, `kv_heads` is 0 without k and v, and `cos_sin` is
// null when nothing is rotated.
struct RopeCacheArgs {
  DType dtype;
  Rows q, k, v;
  Cache cache;
  const int32_t* positions;
  const float* cos_sin;
  const int32_t* slots;
  int tokens, heads, kv_heads, head_size, max_positions;
  const void *q_norm, *k_norm;  // Null, or the weights of RMS norms that heads pass before they turn.
  float eps, offset;
};

// Sizes and strides are in bytes.
struct CopyArgs {
  char* pool;
  const int32_t* pairs;
  int64_t slab_stride, block_stride, block_bytes;
  int slabs, blocks, count;
};

// Normalises `tokens * heads` rows of `size` elements. `residual.data` and the weights may be null.
struct NormArgs {
  DType dtype;
  void* out;
  Rows x, residual;
  const void* weight;
  const void* bias;
  const void* first;  // The weight of an RMS norm that `x` passes before it joins the residual.
  int tokens, heads, size;
  float eps, offset;
  bool subtract_mean;
};

struct ActivationArgs {
  DType dtype;
  Activation kind;
  void* out;
  Rows x;
  int tokens, size;
  bool plain;  // Only on the CPU: a row has `size` elements, and no second half to multiply by.
};

// NO_TOKEN in engine/scheduling/plan.py.
constexpr int32_t kNoToken = -1;

// SAMPLING in engine/native/ops.py.
struct Sampling {
  uint32_t seed[2];
  float temperature, top_p, min_p;
  int32_t top_k;
};

// `settings` has one for each row, or is null when all are greedy.
struct SampleArgs {
  DType dtype;
  int32_t* out;
  Rows logits;
  const Sampling* settings;
  int rows, size;
};

// PENALTIES in engine/native/ops.py.
struct Penalties {
  int32_t slot;
  float repetition, frequency, presence;
};

// The logits are float32, and `counts` is [slots, size].
struct PenaltyArgs {
  Rows logits;
  const int32_t* counts;
  const Penalties* penalties;
  int rows, size, slots;
};

// `logprobs` and `places` are [rows, 1 + top].
struct ScoreArgs {
  DType dtype;
  float* logprobs;
  int32_t* places;
  Rows logits;
  const int32_t* tokens;
  int rows, size, top;
};

}  // namespace pinion
