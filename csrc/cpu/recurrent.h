// Gated DeltaNet. A sequence's tokens go in order, so its result is the same however it is cut into steps.
#pragma once

#include "cpu/activation.h"
#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

template <class T>
void causal_convolution(const ConvolutionArgs& a) {
  constexpr int kChannelsEach = 256;
  const StateMoves& m = a.moves;
  const int parts = divide_up(a.channels, kChannelsEach);
  parallel(int64_t{m.sequences} * parts, int64_t{m.rows} * a.channels * kTaps, [&](int64_t task) {
    const int sequence = task / parts, first = task % parts * kChannelsEach;
    const int64_t source = m.sources[sequence], target = m.targets[sequence];
    if (target < 0) return;
    for_vectors(min(kChannelsEach, a.channels - first), [&](int i, int n) {
      const int channel = first + i;
      const auto past = [&](int64_t slot, int tap) {
        return m.states + (slot * (kTaps - 1) + tap) * a.channels + channel;
      };
      Vec inputs[kTaps] = {}, weights[kTaps];
      for (int tap = 0; tap < kTaps; ++tap) weights[tap] = load(a.weight + int64_t{tap} * a.channels + channel, n);
      for (int tap = 0; source >= 0 && tap < kTaps - 1; ++tap) inputs[tap + 1] = load(past(source, tap), n);
      for (int token = m.query_start[sequence]; token < m.query_start[sequence + 1]; ++token) {
        Vec total{};
        for (int tap = 0; tap < kTaps; ++tap) {
          inputs[tap] = tap + 1 < kTaps ? inputs[tap + 1] : load(row<T>(a.x, token) + channel, n);
          total = fma(inputs[tap], weights[tap], total);
        }
        store(row<T>(a.out, token) + channel, silu(total), n);
      }
      for (int tap = 0; tap < kTaps - 1; ++tap) store(past(target, tap), inputs[tap + 1], n);
    });
  });
}

template <class T>
void scale_to_length(const T* x, int size, float length, float* out) {
  Vec squares{};
  for_vectors(size, [&](int i, int n) { squares = fma(load(x + i, n), load(x + i, n), squares); });
  const float scale = length / __builtin_sqrtf(sum(squares) + 1e-6f);
  for_vectors(size, [&](int i, int n) { store(out + i, load(x + i, n) * scale, n); });
}

// A chunk's tokens take a strip of the state's columns at a time, which then stays in the first cache. Without a
// matrix unit for float32 that is all there is to gain, as the chunked form of the rule has more arithmetic.
constexpr int kChunkTokens = 16, kStripVectors = 4;

struct DeltaToken {
  float query[kMaxStateSize], key[kMaxStateSize], value[kMaxStateSize], result[kMaxStateSize];
  float decay, strength;
};

template <class T>
void read_token(const DeltaRuleArgs& a, int index, int head, DeltaToken& token) {
  const T* const qkv = row<T>(a.qkv, index);
  const T* const value = qkv + 2 * a.key_heads * a.key_size + head * a.value_size;
  const int key_head = head / (a.heads / a.key_heads);
  scale_to_length(qkv + key_head * a.key_size, a.key_size, 1 / __builtin_sqrtf(a.key_size), token.query);
  scale_to_length(qkv + (a.key_heads + key_head) * a.key_size, a.key_size, 1, token.key);
  for_vectors(a.value_size, [&](int i, int n) { store(token.value + i, load(value + i, n), n); });
  const float x = load(row<T>(a.decays, index) + head, 1)[0] + a.decay_bias[head];
  token.decay = __builtin_expf(-a.rates[head] * (x > 20 ? x : __builtin_log1pf(__builtin_expf(x))));
  token.strength = 1 / (1 + __builtin_expf(-load(row<T>(a.strengths, index) + head, 1)[0]));
}

// One pass over the strip changes it for a token, reads that token's result, and recalls the next one's key.
template <int kVectors>
inline void advance_strip(const DeltaRuleArgs& a, float* state, int column, int lanes, DeltaToken* tokens, int count) {
  const auto each_vector = [&](const auto& body) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) body(v, column + v * kLanes, kVectors > 1 ? kLanes : lanes);
  };
  const int keys = a.key_size, width = a.value_size;
  Vec recalled[kVectors] = {};
  for (int k = 0; k < keys; ++k) {
    each_vector([&](int v, int i, int n) {
      recalled[v] = fma(load(state + k * width + i, n), splat(tokens[0].key[k]), recalled[v]);
    });
  }
  for (int t = 0; t < count; ++t) {
    DeltaToken &token = tokens[t], &next = tokens[min(t + 1, count - 1)];
    const Vec decay = splat(token.decay);
    Vec changes[kVectors], results[kVectors] = {};
    each_vector([&](int v, int i, int n) {
      changes[v] = fma(recalled[v], -decay, load(token.value + i, n)) * token.strength, recalled[v] = Vec{};
    });
    for (int k = 0; k < keys; ++k) {
      const Vec key = splat(token.key[k]), query = splat(token.query[k]), next_key = splat(next.key[k]);
      each_vector([&](int v, int i, int n) {
        const Vec changed = fma(changes[v], key, load(state + k * width + i, n) * decay);
        store(state + k * width + i, changed, n);
        results[v] = fma(changed, query, results[v]), recalled[v] = fma(changed, next_key, recalled[v]);
      });
    }
    each_vector([&](int v, int i, int n) { store(token.result + i, results[v], n); });
  }
}

template <class T>
void write_result(const DeltaRuleArgs& a, int index, int head, const float* result) {
  const T* const gate = row<T>(a.gates, index) + head * a.value_size;
  Vec squares{};
  for_vectors(a.value_size, [&](int i, int n) { squares = fma(load(result + i, n), load(result + i, n), squares); });
  const float scale = 1 / __builtin_sqrtf(sum(squares) / a.value_size + a.eps);
  for_vectors(a.value_size, [&](int i, int n) {
    const Vec normed = load(result + i, n) * scale * load(a.norm_weight + i, n);
    store(row<T>(a.out, index) + head * a.value_size + i, normed * silu(load(gate + i, n)), n);
  });
}

template <class T>
void delta_rule(const DeltaRuleArgs& a) {
  const StateMoves& m = a.moves;
  const int size = a.key_size * a.value_size;
  parallel(int64_t{m.sequences} * a.heads, int64_t{m.rows} * a.heads * size, [&](int64_t task) {
    const int sequence = task / a.heads, head = task % a.heads;
    const int64_t source = m.sources[sequence], target = m.targets[sequence];
    if (target < 0) return;
    float* const state = m.states + (target * a.heads + head) * size;
    if (source < 0) {
      __builtin_memset(state, 0, size * sizeof(float));
    } else if (source != target) {
      __builtin_memcpy(state, m.states + (source * a.heads + head) * size, size * sizeof(float));
    }
    DeltaToken tokens[kChunkTokens];
    for (int first = m.query_start[sequence]; first < m.query_start[sequence + 1]; first += kChunkTokens) {
      const int count = min(kChunkTokens, m.query_start[sequence + 1] - first);
      for (int t = 0; t < count; ++t) read_token<T>(a, first + t, head, tokens[t]);
      int column = 0;
      for (; column + kStripVectors * kLanes <= a.value_size; column += kStripVectors * kLanes) {
        advance_strip<kStripVectors>(a, state, column, kLanes, tokens, count);
      }
      for_vectors(a.value_size - column,
                  [&](int i, int n) { advance_strip<1>(a, state, column + i, n, tokens, count); });
      for (int t = 0; t < count; ++t) write_result<T>(a, first + t, head, tokens[t].result);
    }
  });
}

}  // namespace pinion::cpu::PINION_ISA
