// The arguments of Gated DeltaNet. Plain data only, as in arguments.h. engine/native/recurrent.py describes them.
#pragma once

#include "common/arguments.h"

namespace pinion {

// TAPS and MAX_HEAD_SIZE there.
constexpr int kTaps = 4, kMaxStateSize = 128;

// Sequence s owns the rows from `query_start[s]` to `query_start[s + 1]`. Its state goes from slot `sources[s]`, or
// from zero if that is negative, to slot `targets[s]`. One with a negative target is padding.
struct StateMoves {
  const int32_t *query_start, *sources, *targets;
  float* states;
  int sequences, rows, slots, max_query_len;
};

// A state is [kTaps - 1, channels], the oldest row first, and `weight` is [kTaps, channels].
struct ConvolutionArgs {
  DType dtype;
  StateMoves moves;
  Rows x, out;
  const float* weight;
  int channels;
};

// A state is [heads, key_size, value_size]. A row of `qkv` has `key_heads` queries, as many keys, and `heads` values.
struct DeltaRuleArgs {
  DType dtype;
  StateMoves moves;
  Rows qkv, gates, strengths, decays, out;
  const float *rates, *decay_bias, *norm_weight;
  int heads, key_heads, key_size, value_size;
  float eps;
  bool in_order;
};

}  // namespace pinion
