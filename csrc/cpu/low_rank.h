// An adapter's term. A task takes one part of a few rows, and those that share an adapter share its loads.
#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

constexpr int kAdaptedRows = kRegisters / 8;

// Every row adds up its terms in the same order, whatever `kRows` is.
template <class T, int kRows>
void low_rank_rows(const LowRankArgs& a, int first, int slot, int part) {
  const int rank = min(row<int32_t>(a.ranks, slot)[part], a.max_rank);
  if (rank <= 0) return;
  const T* down = row<T>(a.down, slot) + int64_t{part} * a.max_rank * a.inputs;
  Quad reduced[kRows][kMaxRank / 4];
  for (int r = 0; r < rank; r += 4) {
    const T* weights[4];
    for (int j = 0; j < 4; ++j) weights[j] = down + int64_t{min(r + j, rank - 1)} * a.inputs;
    Vec sums[kRows][4] = {};
    for_vectors(a.inputs, [&](int i, int n) {
      PINION_UNROLL
      for (int t = 0; t < kRows; ++t) {
        const Vec x = load(row<T>(a.x, first + t) + i, n);
        PINION_UNROLL
        for (int j = 0; j < 4; ++j) sums[t][j] = fma(x, load(weights[j] + i, n), sums[t][j]);
      }
    });
    PINION_UNROLL
    for (int t = 0; t < kRows; ++t) reduced[t][r / 4] = sum_each(sums[t]);
  }

  const int begin = a.bounds[part];
  const T* up = row<T>(a.up, slot) + begin;
  for_vectors(a.bounds[part + 1] - begin, [&](int i, int n) {
    Vec sums[kRows] = {};
    for (int r = 0; r < rank; ++r) {
      const Vec weights = load(up + r * a.up_stride + i, n);
      PINION_UNROLL
      for (int t = 0; t < kRows; ++t) sums[t] = fma(splat(reduced[t][r / 4][r % 4]), weights, sums[t]);
    }
    PINION_UNROLL
    for (int t = 0; t < kRows; ++t) {
      T* y = row<T>(a.y, first + t) + begin + i;
      store(y, load(y, n) + sums[t], n);
    }
  });
}

template <class T>
void low_rank(const LowRankArgs& a) {
  const int64_t tiles = (a.rows + kAdaptedRows - 1) / kAdaptedRows;
  const int64_t cost = int64_t{a.rows} * a.max_rank * (int64_t{a.parts} * a.inputs + a.bounds[a.parts]);
  parallel(tiles * a.parts, cost, [&](int64_t task) {
    const int first = task / a.parts * kAdaptedRows, count = min(kAdaptedRows, a.rows - first), part = task % a.parts;
    const int32_t* slots = a.row_slots + first;
    const auto held = [&](int slot) { return slot >= 0 && slot < a.slots; };
    int alike = 1;
    while (alike < count && slots[alike] == slots[0]) ++alike;
    if (alike == kAdaptedRows && held(slots[0])) return low_rank_rows<T, kAdaptedRows>(a, first, slots[0], part);
    for (int t = 0; t < count; ++t) {
      if (held(slots[t])) low_rank_rows<T, 1>(a, first + t, slots[t], part);
    }
  });
}

}  // namespace pinion::cpu::PINION_ISA
