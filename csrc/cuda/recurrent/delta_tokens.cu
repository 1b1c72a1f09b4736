// The delta rule, token by token in float32. A result is the same however its sequence is cut into steps.
//
// A block keeps one head's state in registers: a warp has 16 of its keys, and a lane every 32nd column of those. For
// its inputs and its result, each token is looked after by one warp.
#include "cuda/recurrent/common.cuh"

namespace pinion::cuda {
namespace in_order {

constexpr int kWarps = 8, kKeysEach = kMaxStateSize / kWarps, kColumnsEach = kMaxStateSize / 32;
constexpr int kPrefetchedSequences = 4;

using Columns = Pack<float, kColumnsEach>;

struct Token {
  alignas(16) float query[kMaxStateSize], key[kMaxStateSize];
  Columns value[32];
  float decay, strength, overlap;
};

// A warp's part of a token's key, and of its query, times the state before it.
struct Products {
  Columns recalled[kWarps][32], read[kWarps][32];
};

// What lies past `size` is zero.
template <class T>
__device__ Columns load_columns(const T* x, int size) {
  const int lane = threadIdx.x % 32;
  return Columns::of([&](int i) { return lane + 32 * i < size ? widen(x[lane + 32 * i]) : 0.f; });
}

__device__ inline float dot(const Columns& x, const Columns& y) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kColumnsEach; ++i) sum = fmaf(x[i], y[i], sum);
  return sum_over_lanes(sum);
}

__device__ inline Columns sum_over_warps(const Columns (&parts)[kWarps][32]) {
  Columns sum{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Columns part = parts[warp][threadIdx.x % 32];
    sum = Columns::of([&](int i) { return sum[i] + part[i]; });
  }
  return sum;
}

template <class T>
__device__ void stage(const Head<T>& head, int token, Token& to) {
  const int lane = threadIdx.x % 32, size = head.a.key_size;
  const Columns query = load_columns(head.query(token), size), key = load_columns(head.key(token), size);
  const Columns value = load_columns(head.value(token), head.a.value_size);
  const float strength = head.strength(token), decay = expf(head.log_decay(token));
  const float query_scale = inverse_length(dot(query, query)) * rsqrtf(size), key_scale = inverse_length(dot(key, key));
  const float overlap = dot(query, key) * query_scale * key_scale;
#pragma unroll
  for (int i = 0; i < kColumnsEach; ++i) {
    to.query[lane + 32 * i] = query[i] * query_scale, to.key[lane + 32 * i] = key[i] * key_scale;
  }
  to.value[lane] = value;
  if (lane == 0) to.decay = decay, to.strength = strength, to.overlap = overlap;
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 2) delta_rule_kernel(const DeltaRuleArgs a, int most_rows) {
  __shared__ Token tokens[kWarps];
  __shared__ Products products[2];
  const StateMoves& m = a.moves;
  const Head<T> head(a, blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_key = warp * kKeysEach, sequence = blockIdx.y;
  admit_next_kernel();
  if (sequence < kPrefetchedSequences) {
    const float* const guess = head.state(guess_source(m, sequence));
    for (int i = 32 * threadIdx.x; i < a.key_size * a.value_size; i += 32 * blockDim.x) prefetch_line(guess + i);
    if (threadIdx.x == 0) prefetch_line(a.rates + head.index), prefetch_line(a.decay_bias + head.index);
    if (threadIdx.x < a.value_size) prefetch_line(a.norm_weight + threadIdx.x);
  }
  await_previous_kernel();
  const int source = m.sources[sequence], target = m.targets[sequence];
  const int begin = m.query_start[sequence], end = m.query_start[sequence + 1];
  if (target < 0 || end - begin > most_rows) return;
  const auto width_of = [&](int key) { return first_key + key < a.key_size ? a.value_size : 0; };

  Columns state[kKeysEach];
  const float* const from = head.state(max(source, 0)) + first_key * a.value_size;
#pragma unroll
  for (int k = 0; k < kKeysEach; ++k) state[k] = load_columns(from + k * a.value_size, source < 0 ? 0 : width_of(k));

#pragma unroll 1
  for (int first = begin; first < end; first += kWarps) {
    const int count = min(kWarps, end - first);
    Columns gate, result;
    if (warp < count)
      gate = load_columns(head.gate(first + warp), a.value_size), stage(head, first + warp, tokens[warp]);
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      // All of the token is read before the barrier, behind which the next ones may take its place.
      const Token& token = tokens[t];
      const Columns value = token.value[lane];
      const float decay = token.decay, strength = token.strength, overlap = token.overlap;
      float key[kKeysEach];
      Columns recalled{}, read{};
#pragma unroll
      for (int k = 0; k < kKeysEach; ++k) {
        key[k] = token.key[first_key + k];
        recalled = Columns::of([&](int i) { return fmaf(state[k][i], key[k], recalled[i]); });
        read = Columns::of([&](int i) { return fmaf(state[k][i], token.query[first_key + k], read[i]); });
      }
      Products& parts = products[t % 2];
      parts.recalled[warp][lane] = recalled, parts.read[warp][lane] = read;
      __syncthreads();
      recalled = sum_over_warps(parts.recalled);
      const Columns change = Columns::of([&](int i) { return fmaf(-decay, recalled[i], value[i]) * strength; });
      if (warp == t) {
        read = sum_over_warps(parts.read);
        result = Columns::of([&](int i) { return fmaf(overlap, change[i], decay * read[i]); });
      }
#pragma unroll
      for (int k = 0; k < kKeysEach; ++k) {
        state[k] = Columns::of([&](int i) { return fmaf(change[i], key[k], state[k][i] * decay); });
      }
    }
    if (warp >= count) continue;
    const Columns weight = load_columns(a.norm_weight, a.value_size);
    const float scale = rsqrtf(dot(result, result) / a.value_size + a.eps);
#pragma unroll
    for (int i = 0, column = lane; i < kColumnsEach; ++i, column += 32) {
      const float y = result[i] * scale * weight[i] * gate[i] * sigmoid(gate[i]);
      if (column < a.value_size) head.out(first + warp)[column] = narrow<T>(y);
    }
  }
  float* const to = head.state(target) + first_key * a.value_size + lane;
#pragma unroll
  for (int k = 0; k < kKeysEach; ++k) {
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) {
      if (lane + 32 * i < width_of(k)) to[k * a.value_size + 32 * i] = state[k][i];
    }
  }
}

}  // namespace in_order

void delta_rule(const Queue& queue, const DeltaRuleArgs& a, Scratch& scratch) {
  const bool chunks = !a.in_order && a.moves.max_query_len > kMostUnchunkedRows && a.dtype != DType::Float32 &&
                      Alignment(a.dtype).holds(a.qkv, a.gates, a.out, a.key_size, a.value_size);
  with_type(a.dtype, [&](auto type) {
    launch<in_order::delta_rule_kernel<decltype(type)>>(queue, dim3(a.heads, a.moves.sequences), 32 * in_order::kWarps,
                                                        a, chunks ? kMostUnchunkedRows : a.moves.rows);
  });
  if (chunks) chunked_delta_rule(queue, a, scratch);
}

}  // namespace pinion::cuda
