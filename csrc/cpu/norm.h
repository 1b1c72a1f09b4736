#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

template <class T>
void normalise_row(const NormArgs& a, const T* x, const T* weight, T* out) {
  float mean = 0;
  if (a.subtract_mean) {
    Vec total{};
    for_vectors(a.size, [&](int i, int n) { total += load(x + i, n); });
    mean = sum(total) / a.size;
  }
  Vec squares{};
  for_vectors(a.size, [&](int i, int n) {
    const Vec centred = n == kLanes ? load(x + i) - mean : lane_numbers() < n ? load(x + i, n) - mean : Vec{};
    squares = fma(centred, centred, squares);
  });
  const float scale = 1 / __builtin_sqrtf(sum(squares) / a.size + a.eps), offset = a.offset;
  const T* bias = static_cast<const T*>(a.bias);
  for_vectors(a.size, [=](int i, int n) {
    Vec y = (load(x + i, n) - mean) * scale;
    if (weight) y *= load(weight + i, n) + offset;
    if (bias) y += load(bias + i, n);
    store(out + i, y, n);
  });
}

template <class T>
void norm(const NormArgs& a) {
  const int64_t rows = int64_t{a.tokens} * a.heads;
  parallel(rows, rows * a.size, [&](int64_t index) {
    const int64_t token = index / a.heads, column = index % a.heads * a.size;
    const T* x = row<T>(a.x, token) + column;
    T* out = static_cast<T*>(a.out) + index * a.size;
    if (a.first) normalise_row(a, x, static_cast<const T*>(a.first), out), x = out;
    if (a.residual.data) {
      T* residual = row<T>(a.residual, token) + column;
      for_vectors(a.size, [=](int i, int n) { store(residual + i, load(residual + i, n) + load(x + i, n), n); });
      x = residual;
    }
    normalise_row(a, x, static_cast<const T*>(a.weight), out);
  });
}

}  // namespace pinion::cpu::PINION_ISA
