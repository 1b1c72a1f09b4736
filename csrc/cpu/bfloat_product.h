// What the products in bfloat16 share. They need AVX-512 with its BF16 extension.
#pragma once

#include "cpu/codes.h"

namespace pinion::cpu::PINION_ISA {

// Each lane gets its two values, rounded, with the first in the low half.
inline Words pair_up(Vec first, Vec second) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
  return (Words)_mm512_permutexvar_epi16((__m512i)(lane_numbers() * 0x10001 + 0x100000), halves);
}

template <int kPanels, int kDepth>
class BFloatProduct : public Product {
 protected:
  // Pads x with rows of zeros, to a multiple of `row_step`.
  BFloatProduct(const LinearArgs& a, int elements, int row_step)
      : Product(a, {kPanels, kDepth, kMostRows, elements, row_step}), rows_(round_up(a.rows, row_step)),
        lines_(rows_, m_.inputs / kBlock, row_step >= 16) {
    x_ = static_cast<char*>(scratch(Scratch::Inputs, lines_.bytes()));
    parallel(divide_up(rows_, 8), int64_t{rows_} * m_.inputs / 4, [&](int64_t task) {
      for (int k = 0; k < m_.inputs; k += kBlock) {
        for (int r = 8 * task, end = min(r + 8, rows_); r < end; ++r) {
          store_bits(x(r, k), r < a.rows ? load_bits<Words>(row<BFloat>(a.x, r) + k, kBlock) : Words{}, kCacheLine);
        }
      }
    });
  }

  char* x(int r, unsigned k) const { return x_ + lines_.offset(r, k / kBlock); }

  // Like `add`, where `panels` hold the piece's weights in pairs.
  virtual void add_pairs(const Piece& piece, const char* const* panels, Vec* totals) const = 0;

 private:
  void add(const Piece& piece, Vec* totals) const final {
    if (m_.coding == Coding::BFloat16) return add_pairs(piece, piece.weights, totals);
    Words pairs[kPanels][kDepth / 2];
    with_coding(m_.coding, [&](auto coding) {
      for_weights<coding.value, kPanels>(m_, piece, [&](uint64_t k, int v, Vec weight, Vec next) {
        pairs[v][k / 2] = pair_up(weight, next);
      });
    });
    const char* panels[kPanels];
    for (int p = 0; p < kPanels; ++p) panels[p] = reinterpret_cast<const char*>(pairs[p]);
    add_pairs(piece, panels, totals);
  }

  const int rows_;
  const InputLines lines_;
  char* x_;
};

}  // namespace pinion::cpu::PINION_ISA
