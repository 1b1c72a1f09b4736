// Products of 4 and 8-bit weights with inputs that are rounded to 8 bits. A block's products are summed exactly.
#pragma once

#include <type_traits>

#include "cpu/integer_inputs.h"

namespace pinion::cpu::PINION_ISA {

// What each instruction set defines, over the four bytes of each lane. Those of `x` are signed.
Pairs multiply_pairs(Words codes, Words x);
Ints add_pairs(Pairs pairs);
#ifdef PINION_DOT  // In place of those two.
inline Ints add_dots(Ints sums, Words codes, Words x);
constexpr bool kHasDots = true;
#else
inline Ints add_dots(Ints sums, Words codes, Words x) { return sums + add_pairs(multiply_pairs(codes, x)); }
constexpr bool kHasDots = false;
#endif

// Arm multiplies signed bytes only by signed ones.
#ifdef PINION_NEON
constexpr bool kSignedCodes = true;
#else
constexpr bool kSignedCodes = false;
#endif

// The rows of a tile, and the panels of one row: what the registers hold beside their operands.
constexpr int kIntegerRows = kLanes == 16 ? 6 : kLanes == 8 ? 4 : kRegisters == 32 ? 5 : 2;
constexpr int kIntegerStreams = kLanes == 8 ? 4 : kStreams;

template <int kBits, int kMostHeight, int kPanels>
class IntegerProduct final : public Product {
 public:
  explicit IntegerProduct(const LinearArgs& a)
      : Product(a, {kPanels, kDepth, kMostRows, 1 << 18}), x_(a, 1, kFlips ? 0 : 1 << (kBits - 1)) {}

 private:
  static constexpr int kVectors = kPanels * kPanelVectors, kDepth = 256;
  static constexpr bool kFlips = kSignedCodes && kBits == 8;
  // A whole block's products with 4 bits fit in 16.
  static constexpr bool kShortSums = !kHasDots && kBits == 4;
  using Sums = std::conditional_t<kShortSums, Pairs, Ints>;

  void add(const Piece& piece, Vec* totals) const override {
    Vec scales[kDepth / kBlock][kVectors];
    load_scales<kPanels>(m_, piece, x_.block, scales);
    Fetcher<kPanels> fetcher(m_, piece, divide_up(piece.rows, kMostHeight) * piece.depth * kBits / 32);
    for_tiles<kMostHeight>(piece.rows, [&](int r, auto height) {
      add_tile<height.value>(piece, piece.first_row + r, scales, fetcher, totals + r * kVectors);
    });
  }

  // The codes of the inputs from `8 * step + 4 * half`, one to a byte.
  __attribute__((always_inline)) static Words load_codes(const char* const* panels, int64_t step, int half, int v) {
    if (kBits == 4) return load_words(panels, step, v) >> 4 * half & 0x0f0f0f0f;
    return load_words(panels, 2 * step + half, v) ^ (kFlips ? 0x80808080 : 0);
  }

  static Ints accumulate(Ints sums, Words codes, Words x) { return add_dots(sums, codes, x); }
  static Pairs accumulate(Pairs sums, Words codes, Words x) { return sums + multiply_pairs(codes, x); }

  template <int kRows>
  __attribute__((noinline)) void add_tile(const Piece& piece, int first_row, const Vec (*scales)[kVectors],
                                          Fetcher<kPanels>& shared, Vec* totals) const {
    Fetcher<kPanels> fetcher = shared;
    for (int64_t step = 0; 8 * step < piece.depth; ++scales) {
      const auto* x = reinterpret_cast<const uint32_t*>(x_.codes(first_row, piece.input + 8 * step));
      const IntegerInputs::Block* const blocks = x_.blocks(first_row, piece.input + 8 * step);
      Sums sums[kRows][kVectors];
      PINION_UNROLL for (int r = 0; r < kRows; ++r) {
        if (kRows > 1) __builtin_prefetch(x + (x_.lines.line_bytes() + r * kCacheLine) / 4);
        PINION_UNROLL for (Sums& sum : sums[r]) sum = (Sums)(Ints{} + (kShortSums ? 0 : blocks[r].offset));
      }
      const int64_t end = step + x_.block / 8;
      do {
        PINION_UNROLL for (int half = 0; half < 2; ++half, ++x) {
          if (kBits == 8 || half == 0) fetcher.line();
          Words codes[kVectors];
          PINION_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = load_codes(piece.weights, step, half, v);
          PINION_UNROLL for (int r = 0; r < kRows; ++r) {
            const Words values = Words{} + x[r * kCacheLine / 4];
            PINION_UNROLL for (int v = 0; v < kVectors; ++v) {
              sums[r][v] = accumulate(sums[r][v], codes[v], values);
              if (kRows > 1) PINION_IN_REGISTER(sums[r][v]);
            }
          }
        }
      } while (++step < end);
      PINION_UNROLL for (int r = 0; r < kRows; ++r) {
        PINION_UNROLL for (int v = 0; v < kVectors; ++v) {
          Ints sum = (Ints)sums[r][v];
          if constexpr (kShortSums) sum = add_pairs(sums[r][v]) + blocks[r].offset;
          Vec& total = totals[r * kVectors + v];
          total = fma(__builtin_convertvector(sum, Vec), (*scales)[v] * blocks[r].scale, total);
        }
      }
    }
    shared = fetcher;
  }

  const IntegerInputs x_;
};

template <int kBits>
void multiply_integers(const LinearArgs& a) {
  a.rows == 1 ? IntegerProduct<kBits, 1, kIntegerStreams>(a).run()
              : IntegerProduct<kBits, kIntegerRows, kTilePanels>(a).run();
}

void integer_linear(const LinearArgs& a) { a.matrix.bits == 4 ? multiply_integers<4>(a) : multiply_integers<8>(a); }

}  // namespace pinion::cpu::PINION_ISA
