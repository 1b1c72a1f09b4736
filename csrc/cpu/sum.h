#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

template <class T>
void sum_rows(const SumArgs& a) {
  for_vectors(a.size, [&](int i, int n) {
    Vec total = load(row<T>(a.rows, 0) + i, n);
    for (int r = 1; r < a.count; ++r) total += load(row<T>(a.rows, r) + i, n);
    store(static_cast<T*>(a.out) + i, total, n);
  });
}

}  // namespace pinion::cpu::PINION_ISA
