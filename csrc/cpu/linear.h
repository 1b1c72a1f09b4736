// Products in float32, over weights of any form. Widening them is exact.
#pragma once

#include "cpu/codes.h"

namespace pinion::cpu::PINION_ISA {

// As large a tile as the registers hold, beside one input's weights and a broadcast.
constexpr int kSumRows = kLanes == 16 ? 8 : (kRegisters - 1) / kPanelVectors - 1;
// Short sums round less, so it is the same for every number of rows.
constexpr int kDepth = kLanes == 16 ? 128 : 256;
// From this many rows on, widening 16-bit weights once costs less than widening them in every tile.
constexpr int kManyRows = 3 * kSumRows;

template <int kPanels>
using Widened = Vec[kPanels][kDepth * kPanelVectors];

template <class W, int kRows, int kPanels>
__attribute__((noinline)) void add_tile(const float* x, int64_t x_stride, const char* const* panels, int depth,
                                        Fetcher<kPanels>& shared, Vec* totals) {
  constexpr int kVectors = kPanels * kPanelVectors;
  Fetcher<kPanels> fetcher = shared;
  Vec sums[kRows][kVectors] = {};
  const auto add_input = [&](int64_t k) __attribute__((always_inline)) {
    Vec weights[kVectors];
    PINION_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] =
          load(reinterpret_cast<const W*>(panels[v / kPanelVectors]) + k * kPanel + v % kPanelVectors * kLanes);
    }
    PINION_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec value = splat(x[r * x_stride + k]);
      PINION_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(value, weights[v], sums[r][v]);
    }
  };
  int64_t k = 0;
  for (; k + 2 <= depth; k += 2) {
    if (kPanels == kTilePanels) fetcher.line();  // The hardware keeps up with one row's streams.
    add_input(k);
    add_input(k + 1);
  }
  if (k < depth) add_input(k);
  PINION_UNROLL for (int r = 0; r < kRows; ++r) {
    PINION_UNROLL for (int v = 0; v < kVectors; ++v) totals[r * kVectors + v] += sums[r][v];
  }
  shared = fetcher;
}

template <int kPanels>
void widen(const Matrix& m, const Piece& piece, Widened<kPanels>& to) {
  with_coding(m.coding, [&](auto coding) {
    for_weights<coding.value, kPanels>(m, piece, [&](int64_t k, int v, Vec weight, Vec next) {
      Vec* const place = to[v / kPanelVectors] + k * kPanelVectors + v % kPanelVectors;
      place[0] = weight, place[kPanelVectors] = next;
    });
  });
}

class FloatProduct final : public Product {
 public:
  explicit FloatProduct(const LinearArgs& a)
      : Product(a, {a.rows == 1 ? kStreams : kTilePanels, kDepth, 96, 1 << 16}), x_(a.x) {
    if (a.dtype == DType::Float32) return;
    x_ = {scratch(Scratch::Inputs, int64_t{a.rows} * m_.inputs * sizeof(float)), m_.inputs};
    parallel(a.rows, int64_t{a.rows} * m_.inputs, [&](int64_t r) {
      with_type(a.dtype, [&](auto zero) { convert(row<decltype(zero)>(a.x, r), row<float>(x_, r), m_.inputs); });
    });
  }

 private:
  void add(const Piece& piece, Vec* totals) const override {
    if (m_.coding == Coding::Plain) return with_type(m_.type, [&](auto w) { add_plain<decltype(w)>(piece, totals); });
    if (a_.rows == 1) return with_coding(m_.coding, [&](auto coding) { add_coded_row<coding.value>(piece, totals); });
    Widened<kTilePanels> widened;
    widen<kTilePanels>(m_, piece, widened);
    add_widened(piece, widened, totals);
  }

  template <class W>
  void add_plain(const Piece& piece, Vec* totals) const {
    if (a_.rows == 1) return add_rows<W, 1, kStreams>(piece, piece.weights, totals);
    if (piece.rows < kManyRows || sizeof(W) == sizeof(float)) return add_rows<W>(piece, piece.weights, totals);
    Widened<kTilePanels> widened;
    for (int p = 0; p < kTilePanels; ++p) {
      const W* from = reinterpret_cast<const W*>(piece.weights[p]);
      for (int i = 0, end = piece.depth * kPanelVectors; i < end; ++i) widened[p][i] = load(from + i * kLanes);
    }
    add_widened(piece, widened, totals);
  }

  void add_widened(const Piece& piece, const Widened<kTilePanels>& widened, Vec* totals) const {
    const char* panels[kTilePanels];
    for (int p = 0; p < kTilePanels; ++p) panels[p] = reinterpret_cast<const char*>(widened[p]);
    add_rows<float>(piece, panels, totals);
  }

  template <class W, int kRows = kSumRows, int kPanels = kTilePanels>
  void add_rows(const Piece& piece, const char* const* panels, Vec* totals) const {
    const int steps = divide_up(piece.rows, kRows) * divide_up(piece.depth, 2);
    Fetcher<kPanels> fetcher(m_, piece, steps);
    for_tiles<kRows>(piece.rows, [&](int r, auto height) {
      add_tile<W, height.value>(row<float>(x_, piece.first_row + r) + piece.input, x_.stride, panels, piece.depth,
                                fetcher, totals + r * kPanels * kPanelVectors);
    });
  }

  template <Coding kCoding>
  void add_coded_row(const Piece& piece, Vec* totals) const {
    const float* const x = row<float>(x_, 0) + piece.input;
    Vec sums[kStreams * kPanelVectors] = {};
    for_weights<kCoding, kStreams>(m_, piece, [&](int64_t k, int v, Vec weight, Vec next) {
      sums[v] = fma(splat(x[k + 1]), next, fma(splat(x[k]), weight, sums[v]));
    });
    PINION_UNROLL for (int v = 0; v < kStreams * kPanelVectors; ++v) totals[v] += sums[v];
  }

  Rows x_;
};

inline void lookup(const LookupArgs& a) {
  const Matrix& m = a.matrix;
  parallel(a.count, int64_t{a.count} * m.inputs * kPanel, [&](int64_t r) {
    const int panel = a.indices[r] / kPanel, column = a.indices[r] % kPanel;
    for (int input = 0; input < m.inputs; input += kDepth) {
      const char* const words = m.panels + panel_bytes(m, int64_t{panel} * m.inputs + input);
      const Piece piece{0, 0, input, min(kDepth, m.inputs - input), {panel}, {words}, kDepth};
      Widened<1> widened;
      widen<1>(m, piece, widened);
      float values[kDepth];
      for (int k = 0; k < piece.depth; ++k) values[k] = widened[0][k * kPanelVectors + column / kLanes][column % kLanes];
      with_type(a.dtype, [&](auto zero) {
        convert(values, static_cast<decltype(zero)*>(a.out) + r * m.inputs + input, piece.depth);
      });
    }
  });
}

}  // namespace pinion::cpu::PINION_ISA
