// Gated DeltaNet. A sequence's tokens go in order, with its state in registers, so one kernel serves prompts and
// decodes and a result is the same however the sequence is cut into steps.
#include "cuda/launch.cuh"
#include "cuda/recurrent/kernels.h"

namespace pinion::cuda {

constexpr int kRecurrentThreads = 128, kRecurrentWarps = kRecurrentThreads / 32;
constexpr int kConvolvedRows = 16, kMostRowBlocks = 32;

// A thread takes a channel, and every `gridDim.z`th run of rows. Only the first run reads the state, so the thread that
// has it can then write the state in place.
template <class T>
__global__ void __launch_bounds__(kRecurrentThreads) convolution_kernel(const ConvolutionArgs a) {
  constexpr int kPast = kTaps - 1;
  static_assert(kConvolvedRows >= kPast);
  const StateMoves& m = a.moves;
  const int channel = blockIdx.x * kRecurrentThreads + threadIdx.x, sequence = blockIdx.y;
  join_queue();
  const int64_t source = m.sources[sequence], target = m.targets[sequence];
  const int begin = m.query_start[sequence], count = m.query_start[sequence + 1] - begin;
  if (target < 0 || channel >= a.channels) return;
  const auto input = [&](int token) -> float {
    if (token >= 0) return token < count ? widen(row<T>(a.x, begin + token)[channel]) : 0.f;
    return source < 0 ? 0.f : m.states[(source * kPast + kPast + token) * a.channels + channel];
  };

  for (int first = blockIdx.z * kConvolvedRows; first < count; first += gridDim.z * kConvolvedRows) {
    float inputs[kPast + kConvolvedRows], weights[kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = a.weight[tap * a.channels + channel];
#pragma unroll
    for (int i = 0; i < kPast + kConvolvedRows; ++i) inputs[i] = input(first + i - kPast);
#pragma unroll
    for (int i = 0; i < kConvolvedRows; ++i) {
      if (first + i >= count) break;
      float total = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) total = fmaf(inputs[i + tap], weights[tap], total);
      row<T>(a.out, begin + first + i)[channel] = narrow<T>(total / (1 + expf(-total)));
    }
  }
  if (blockIdx.z > 0) return;
  float last[kPast];
#pragma unroll
  for (int tap = 0; tap < kPast; ++tap) last[tap] = input(count - kPast + tap);
#pragma unroll
  for (int tap = 0; tap < kPast; ++tap) m.states[(target * kPast + tap) * a.channels + channel] = last[tap];
}

// A block takes kColumns of one head's state. Four lanes share a column, and take its rows in turn, four at a time.
constexpr int kColumns = kRecurrentThreads / 4, kQuads = kMaxStateSize / 16, kStagedTokens = 16;

struct Staged {
  alignas(16) float queries[kStagedTokens][kMaxStateSize], keys[kStagedTokens][kMaxStateSize];
  float values[kStagedTokens][kColumns], decays[kStagedTokens], strengths[kStagedTokens];
};

// A whole warp calls it. What lies past `size` becomes zero.
template <class T>
__device__ void scale_to_length(const T* x, int size, float length, float* out) {
  const int lane = threadIdx.x % 32;
  float own[kMaxStateSize / 32], squares = 0;
#pragma unroll
  for (int i = 0; i < kMaxStateSize / 32; ++i) {
    own[i] = lane + 32 * i < size ? widen(x[lane + 32 * i]) : 0.f;
    squares = fmaf(own[i], own[i], squares);
  }
#pragma unroll
  for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(kWholeWarp, squares, step);
  const float scale = length * rsqrtf(squares + 1e-6f);
#pragma unroll
  for (int i = 0; i < kMaxStateSize / 32; ++i) out[lane + 32 * i] = own[i] * scale;
}

// Each warp takes some of the tokens.
template <class T>
__device__ void stage_tokens(const DeltaRuleArgs& a, int first, int count, Staged& staged) {
  static_assert(kColumns == 32, "a lane stages one value");
  const int lane = threadIdx.x % 32, head = blockIdx.y, key_head = head / (a.heads / a.key_heads);
  const int column = blockIdx.x * kColumns + lane;
  for (int token = threadIdx.x / 32; token < count; token += kRecurrentWarps) {
    const T* const qkv = row<T>(a.qkv, first + token);
    const T* const values = qkv + 2 * a.key_heads * a.key_size + head * a.value_size;
    const float value = column < a.value_size ? widen(values[column]) : 0.f;
    const float x = widen(row<T>(a.decays, first + token)[head]) + a.decay_bias[head];
    const float strength = widen(row<T>(a.strengths, first + token)[head]);
    scale_to_length(qkv + key_head * a.key_size, a.key_size, rsqrtf(float(a.key_size)), staged.queries[token]);
    scale_to_length(qkv + (a.key_heads + key_head) * a.key_size, a.key_size, 1.f, staged.keys[token]);
    staged.values[token][lane] = value;
    if (lane == 0) {
      staged.decays[token] = expf(-a.rates[head] * (x > 20 ? x : log1pf(expf(x))));
      staged.strengths[token] = 1 / (1 + expf(-strength));
    }
  }
}

__device__ inline float sum_over_column(const float (&parts)[4]) {
  float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  sum += __shfl_xor_sync(kWholeWarp, sum, 8);
  return sum + __shfl_xor_sync(kWholeWarp, sum, 16);
}

template <class T>
__global__ void __launch_bounds__(kRecurrentThreads) delta_rule_kernel(const DeltaRuleArgs a) {
  using Quad = Pack<float, 4>;
  __shared__ Staged staged;
  const StateMoves& m = a.moves;
  const int lane = threadIdx.x % 32, part = lane / 8, own = threadIdx.x / 32 * 8 + lane % 8;
  const int column = blockIdx.x * kColumns + own, head = blockIdx.y, sequence = blockIdx.z;
  join_queue();
  const int64_t source = m.sources[sequence], target = m.targets[sequence];
  const int begin = m.query_start[sequence], end = m.query_start[sequence + 1];
  if (target < 0) return;
  const auto key_of = [&](int quad, int i) { return (4 * quad + part) * 4 + i; };
  const auto inside = [&](int key) { return key < a.key_size && column < a.value_size; };
  const auto place = [&](int64_t slot, int key) {
    return ((slot * a.heads + head) * a.key_size + key) * a.value_size + column;
  };

  float state[kQuads][4];
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      state[quad][i] = source >= 0 && inside(key_of(quad, i)) ? m.states[place(source, key_of(quad, i))] : 0.f;
    }
  }
  for (int first = begin; first < end; first += kStagedTokens) {
    const int count = min(kStagedTokens, end - first);
    stage_tokens<T>(a, first, count, staged);
    __syncthreads();
    for (int token = 0; token < count; ++token) {
      Quad keys[kQuads];
      float recalled[4] = {}, results[4] = {};
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        keys[quad] = *reinterpret_cast<const Quad*>(&staged.keys[token][key_of(quad, 0)]);
#pragma unroll
        for (int i = 0; i < 4; ++i) recalled[i] = fmaf(state[quad][i], keys[quad][i], recalled[i]);
      }
      const float decay = staged.decays[token];
      const float change = (staged.values[token][own] - sum_over_column(recalled) * decay) * staged.strengths[token];
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const Quad queries = *reinterpret_cast<const Quad*>(&staged.queries[token][key_of(quad, 0)]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          state[quad][i] = fmaf(change, keys[quad][i], state[quad][i] * decay);
          results[i] = fmaf(state[quad][i], queries[i], results[i]);
        }
      }
      const float result = sum_over_column(results);
      if (part == 0 && column < a.value_size)
        row<T>(a.out, first + token)[head * a.value_size + column] = narrow<T>(result);
    }
    __syncthreads();
  }
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (inside(key_of(quad, i))) m.states[place(target, key_of(quad, i))] = state[quad][i];
    }
  }
}

void causal_convolution(const Queue& queue, const ConvolutionArgs& a) {
  const int runs = min(divide_up(a.max_query_len, kConvolvedRows), kMostRowBlocks);
  const dim3 grid(divide_up(a.channels, kRecurrentThreads), a.moves.sequences, runs);
  with_type(a.dtype, [&](auto type) { launch<convolution_kernel<decltype(type)>>(queue, grid, kRecurrentThreads, a); });
}

void delta_rule(const Queue& queue, const DeltaRuleArgs& a) {
  const dim3 grid(divide_up(a.value_size, kColumns), a.heads, a.moves.sequences);
  with_type(a.dtype, [&](auto type) { launch<delta_rule_kernel<decltype(type)>>(queue, grid, kRecurrentThreads, a); });
}

}  // namespace pinion::cuda
