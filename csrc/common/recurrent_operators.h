// The front ends of the operators for Gated DeltaNet, shared by both libraries as in operators.h.
#pragma once

#include "common/operators.h"
#include "common/recurrent.h"

namespace pinion {

inline StateMoves state_moves(const Checker& check, const Tensor& x, const Tensor& states, Shape shape,
                              const Tensor& query_start, const Tensor& moves, int64_t max_query_len) {
  StateMoves m{};
  m.states = check.floats("states", states, shape);
  m.sources = check.indices("moves", moves, {2, kAny});
  m.sequences = moves.size(1), m.rows = x.size(0), m.slots = states.size(0);
  check.require(m.sequences <= 65535, "there may be at most 65535 sequences, not ", m.sequences);
  m.targets = m.sources + m.sequences;
  m.query_start = check.indices("query_start", query_start, {m.sequences + 1});
  check.require(max_query_len > 0 && max_query_len <= INT_MAX / 2, "max_query_len cannot be ", max_query_len);
  m.max_query_len = max_query_len;
  return m;
}

template <class Device>
void causal_convolution(const Tensor& x, const Tensor& weight, const Tensor& states, const Tensor& query_start,
                        const Tensor& moves, int64_t max_query_len, const Tensor& out) {
  const Checker check("causal_convolution", x);
  ConvolutionArgs a{check.dtype()};
  a.x = check.rows("x", x, {kAny, kAny});
  a.channels = x.size(1);
  a.out = check.rows("out", out, {x.size(0), a.channels});
  a.weight = check.floats("weight", weight, {kTaps, a.channels});
  a.moves = state_moves(check, x, states, {kAny, kTaps - 1, a.channels}, query_start, moves, max_query_len);
  if (out.numel() > 0 && a.moves.sequences > 0) Device(x).run(a);
}

template <class Device>
void delta_rule(const Tensor& qkv, const Tensor& gates, const Tensor& strengths, const Tensor& decays,
                const Tensor& rates, const Tensor& decay_bias, const Tensor& norm_weight, double eps,
                const Tensor& states, const Tensor& query_start, const Tensor& moves, int64_t max_query_len,
                bool in_order, const Tensor& out) {
  const Checker check("delta_rule", qkv);
  DeltaRuleArgs a{check.dtype()};
  a.qkv = check.rows("qkv", qkv, {kAny, kAny});
  a.moves = state_moves(check, qkv, states, {kAny, kAny, kAny, kAny}, query_start, moves, max_query_len);
  a.heads = states.size(1), a.key_size = states.size(2), a.value_size = states.size(3);
  check.require(states.numel() > 0 && a.heads <= 65535 && a.key_size <= kMaxStateSize && a.value_size <= kMaxStateSize,
                "there must be from 1 to 65535 heads, each of a size from 1 to ", kMaxStateSize);
  const int64_t keys = qkv.size(1) - int64_t{a.heads} * a.value_size;
  a.key_heads = keys / (2 * a.key_size);
  check.require(a.key_heads > 0 && keys % (2 * a.key_size) == 0 && a.heads % a.key_heads == 0,
                "the width of qkv fits no number of key heads that divides the ", a.heads, " heads");
  a.gates = check.rows("gates", gates, {a.moves.rows, int64_t{a.heads} * a.value_size});
  a.strengths = check.rows("strengths", strengths, {a.moves.rows, a.heads});
  a.decays = check.rows("decays", decays, {a.moves.rows, a.heads});
  a.rates = check.floats("rates", rates, {a.heads});
  a.decay_bias = check.floats("decay_bias", decay_bias, {a.heads});
  a.norm_weight = check.floats("norm_weight", norm_weight, {a.value_size});
  a.eps = eps, a.in_order = in_order;
  a.out = check.rows("out", out, {a.moves.rows, gates.size(1)});
  if (out.numel() > 0 && a.moves.sequences > 0) Device(qkv).run(a);
}

}  // namespace pinion
