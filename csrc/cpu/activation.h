#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }
inline Vec silu(Vec x) { return x / (1.f + exp(-x)); }

// (1 + tanh(u)) / 2 is the logistic function of 2u.
inline Vec gelu_tanh(Vec x) { return x / (1.f + exp(x * polynomial(x * x, -1.59576912f, -0.0713548163f))); }

// erfc by Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
inline Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.707106781f, t = 1.f / polynomial(z, 1.f, 0.3275911f);
  const Vec series = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Vec tail = 0.5f * t * series * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

template <class T, Vec (*activation)(Vec)>
void gate(const ActivationArgs& a) {
  parallel(a.tokens, int64_t{a.tokens} * a.size * 2, [&](int64_t token) {
    const T *gates = row<T>(a.x, token), *values = gates + a.size;
    T* out = static_cast<T*>(a.out) + token * a.size;
    for_vectors(a.size, [=, plain = a.plain](int i, int n) {
      const Vec y = activation(load(gates + i, n));
      store(out + i, plain ? y : y * load(values + i, n), n);
    });
  });
}

template <class T>
void gated_activation(const ActivationArgs& a) {
  switch (a.kind) {
    case Activation::Silu: return gate<T, silu>(a);
    case Activation::Gelu: return gate<T, gelu>(a);
    case Activation::GeluTanh: return gate<T, gelu_tanh>(a);
    case Activation::Sigmoid: return gate<T, sigmoid>(a);
    case Activation::Tanh: return gate<T, tanh>(a);
  }
}

}  // namespace pinion::cpu::PINION_ISA
