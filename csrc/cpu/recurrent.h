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

template <class T>
void delta_step(const DeltaRuleArgs& a, int token, int head, float* state) {
  const T* const qkv = row<T>(a.qkv, token);
  const int key_head = head / (a.heads / a.key_heads), width = a.value_size;
  float query[kMaxStateSize], key[kMaxStateSize];
  scale_to_length(qkv + key_head * a.key_size, a.key_size, 1 / __builtin_sqrtf(a.key_size), query);
  scale_to_length(qkv + (a.key_heads + key_head) * a.key_size, a.key_size, 1, key);
  const float x = load(row<T>(a.decays, token) + head, 1)[0] + a.decay_bias[head];
  const float decay = __builtin_expf(-a.rates[head] * (x > 20 ? x : __builtin_log1pf(__builtin_expf(x))));
  const float strength = 1 / (1 + __builtin_expf(-load(row<T>(a.strengths, token) + head, 1)[0]));

  Vec changes[kMaxStateSize / kLanes] = {}, results[kMaxStateSize / kLanes] = {};
  for (int k = 0; k < a.key_size; ++k) {
    for_vectors(width, [&](int i, int n) {
      changes[i / kLanes] = fma(load(state + k * width + i, n), splat(key[k]), changes[i / kLanes]);
    });
  }
  const T* const value = qkv + 2 * a.key_heads * a.key_size + head * width;
  for_vectors(width, [&](int i, int n) {
    changes[i / kLanes] = (load(value + i, n) - changes[i / kLanes] * decay) * strength;
  });
  for (int k = 0; k < a.key_size; ++k) {
    for_vectors(width, [&](int i, int n) {
      const Vec next = fma(changes[i / kLanes], splat(key[k]), load(state + k * width + i, n) * decay);
      store(state + k * width + i, next, n);
      results[i / kLanes] = fma(next, splat(query[k]), results[i / kLanes]);
    });
  }
  for_vectors(width, [&](int i, int n) { store(row<T>(a.out, token) + head * width + i, results[i / kLanes], n); });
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
    for (int token = m.query_start[sequence]; token < m.query_start[sequence + 1]; ++token) {
      delta_step<T>(a, token, head, state);
    }
  });
}

}  // namespace pinion::cpu::PINION_ISA
