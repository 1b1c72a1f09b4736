// Rounds rows of inputs to 8 bits, in blocks that have a scale each.
#pragma once

#include "cpu/codes.h"

namespace pinion::cpu::PINION_ISA {

class IntegerInputs {
 public:
  struct Block {
    float scale;
    int32_t offset;  // What the zero point of the weights adds to the block's products.
  };

  // Pads x with rows of zeros, to a multiple of `row_step`.
  IntegerInputs(const LinearArgs& a, int row_step, int zero_point)
      : block(a.matrix.group % kCacheLine ? kBlock : kCacheLine),
        rows(round_up(a.rows, row_step)),
        lines(rows, divide_up(a.matrix.inputs, kCacheLine), row_step > 1) {
    const int inputs = a.matrix.inputs;
    const int64_t bytes = lines.bytes();
    codes_ = static_cast<char*>(scratch(Scratch::Inputs, bytes + bytes / kBlock * sizeof(Block)));
    blocks_ = reinterpret_cast<Block*>(codes_ + bytes);
    // Eight rows fill a line of Blocks, which two threads should not share.
    parallel(divide_up(rows, 8), int64_t{rows} * inputs * 4, [&](int64_t task) {
      with_type(a.dtype, [&](auto zero) {
        using T = decltype(zero);
        static constexpr T kZeros[kCacheLine] = {};
        for (int k = 0; k < inputs; k += block) {
          for (int r = 8 * task, end = min(r + 8, rows); r < end; ++r) {
            const T* const x = r < a.rows ? row<T>(a.x, r) + k : kZeros;
            *blocks(r, k) = block == kBlock ? round<kBlock>(x, codes(r, k), zero_point)
                                            : round<kCacheLine>(x, codes(r, k), zero_point);
          }
        }
      });
    });
  }

  char* codes(int r, unsigned k) const { return codes_ + lines.offset(r, k / kCacheLine) + k % kCacheLine; }
  Block* blocks(int r, unsigned k) const { return blocks_ + int64_t{k / kBlock} * rows + r; }

  const int block, rows;
  const InputLines lines;

 private:
  // The scale also holds the sum of each pair to 128, so that its products with two unsigned bytes add up in 16 bits.
  template <int kSize, class T>
  __attribute__((always_inline)) static Block round(const T* from, char* to, uint32_t zero_point) {
    using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
    constexpr float kRound = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    Vec x[kSize / kLanes];
    Ints peaks = (Ints)splat(1e-30f);  // Compared as integers, NaN is largest, and so reaches the result.
    PINION_UNROLL for (int v = 0; v < kSize / kLanes; ++v) {
      x[v] = load(from + v * kLanes);
      const Vec pairs = x[v] + (Vec)((Longs)x[v] << 32 | (Longs)x[v] >> 32);
      peaks = max(peaks, max((Ints)x[v] & 0x7fffffff, (Ints)pairs & 0x7fffffff));
    }
    const Vec peak = (Vec)(Ints{} + across(peaks, [](auto a, auto b) { return max(a, b); }));
    const Vec inverse = splat(127 / peak[0]);
    Words total{};
    PINION_UNROLL for (int v = 0; v < kSize / kLanes; ++v) {
      const Words codes = (Words)fma(x[v], inverse, splat(kRound)) - (Words)splat(kRound);
      store_bits(to + v * kLanes, low_bytes(codes), kLanes);
      total += codes;
    }
    return {peak[0] * (1.f / 127), int32_t(-zero_point * across(total, [](auto a, auto b) { return a + b; }))};
  }

  char* codes_;
  Block* blocks_;
};

// The scales of a piece's weights, for each of its blocks.
template <int kPanels, int kVectors>
void load_scales(const Matrix& m, const Piece& piece, int block, Vec (*to)[kVectors]) {
  Groups<kPanels> groups(m, piece);
  for (int k = 0; k < piece.depth; k += block, groups.advance(block)) groups.scales(*to++);
}

}  // namespace pinion::cpu::PINION_ISA
