// Cuts a matrix product into pieces that fit the caches, and shares them among threads. Subclasses do the arithmetic.
//
// A panel holds kPanel outputs with the inputs running down it, so a tile of sums stays in registers and nothing is
// summed across lanes. Within one kind of arithmetic, every kernel adds an output's terms in the same order, so a row's
// result does not depend on the rows beside it or on the number of threads.
#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

constexpr int kPanelVectors = kPanel / kLanes;
// One row is bound by memory, which a core reads faster as several streams than as one.
constexpr int kMostPanels = 6, kStreams = kLanes > 4 ? kMostPanels : kRegisters == 32 ? 3 : 2;
// The panels in a tile of more rows.
constexpr int kTilePanels = kLanes == 16 ? 3 : 1;
constexpr int kMostRows = 192;

// The bytes that this many inputs take in a panel.
inline int64_t panel_bytes(const Matrix& m, int64_t inputs) { return inputs * m.bits * (kPanel / 8); }

// Some rows of x, times some inputs of a few panels.
struct Piece {
  int first_row, rows, input, depth;
  int panels[kMostPanels];
  const char* weights[kMostPanels];
  int ahead;  // How many inputs further on, counting through the next panel, lies the piece to fetch meanwhile.
};

// Fetches the next piece in `steps` even parts, so that memory is read all the while.
template <int kPanels>
class Fetcher {
 public:
  Fetcher(const Matrix& m, const Piece& piece, int steps) : step_(divide_up(panel_bytes(m, piece.depth), steps)) {
    for (int p = 0; p < kPanels; ++p) from_[p] = piece.weights[p] + panel_bytes(m, piece.ahead);
  }

  // The start of the next part, which is all of a short one.
  __attribute__((always_inline)) void line() {
    PINION_UNROLL for (const char* from : from_) __builtin_prefetch(from + done_, 0, 2);
    done_ += step_;
  }

  __attribute__((always_inline)) void lines() {
    const int end = done_ + step_;
    for (int at = (done_ + kCacheLine - 1) & -kCacheLine; at < end; at += kCacheLine) {
      PINION_UNROLL for (const char* from : from_) __builtin_prefetch(from + at, 0, 2);
    }
    done_ = end;
  }

 private:
  const char* from_[kPanels];
  int64_t step_, done_ = 0;
};

template <auto kValue>
struct Constant {
  static constexpr auto value = kValue;
};

// Calls `tile(first row, Constant<height>)` for as few tiles of even height as cover the rows.
template <int kMost, class Tile>
void for_tiles(int rows, const Tile& tile, int first = 0) {
  while (rows > 0) {
    if constexpr (kMost > 1) {
      if (rows <= divide_up(rows, kMost) * (kMost - 1)) return for_tiles<kMost - 1>(rows, tile, first);
    }
    tile(first, Constant<kMost>{});
    first += kMost, rows -= kMost;
  }
}

// Where a copy of x has each cache line of each row. Those of consecutive rows lie side by side, so that a tile needs
// one pointer. With `banded` that holds within bands of 16 rows, and a tile of AMX reads its band in order.
class InputLines {
 public:
  InputLines(int rows, int lines, bool banded)
      : band_step_(banded ? kBand * lines : kBand),
        line_step_(banded ? kBand : rows | 1),  // An even step would crowd a few of the cache's sets.
        bytes_(int64_t{round_up(rows + 1, kBand)} * lines * kCacheLine) {}

  int64_t bytes() const { return bytes_; }
  int64_t line_bytes() const { return line_step_ * kCacheLine; }
  int64_t offset(unsigned r, int line) const {
    return (r / kBand * band_step_ + r % kBand + line * line_step_) * kCacheLine;
  }

 private:
  static constexpr int kBand = 16;
  const int64_t band_step_, line_step_, bytes_;
};

struct Tiling {
  int panels, depth;  // Of a piece, whose weights stay in L1 from one tile of rows to the next.
  // The most of x that a task takes at a time, so that it stays in L2. Rows by panels fit in kMostRows by kTilePanels.
  int rows, elements;
  int row_step = 1;    // Pieces start at multiples of this, and may write totals up to the next.
};

class Product {
 public:
  void run() const {
    const int steps = divide_up(a_.rows, tiling_.row_step), blocks = divide_up(a_.rows, tiling_.rows);
    // A strip that is short of panels repeats its last. That costs one row nothing, so it is shared out more finely.
    const int panels = divide_up(m_.outputs, kPanel), unit = a_.rows == 1 ? 1 : tiling_.panels;
    const int units = divide_up(panels, unit), threads = thread_count();
    const int64_t cost = int64_t{m_.inputs} * m_.outputs * a_.rows;
    // Long runs are read faster, and more of them keep the threads level.
    const int runs_a_thread = min<int64_t>(1 + cost / threads / blocks / (1 << 22), 16);
    const int runs = min(units, threads * runs_a_thread);
    parallel(int64_t{blocks} * runs, cost, [&](int64_t task) {
      const int block = task / runs, run = task % runs;
      run_task({cut(steps, block, blocks) * tiling_.row_step,
                min(cut(steps, block + 1, blocks) * tiling_.row_step, a_.rows), cut(units, run, runs) * unit,
                min(cut(units, run + 1, runs) * unit, panels)});
    });
  }

 protected:
  struct Task {
    int first_row, end_row, first_panel, end_panel;
  };

  Product(const LinearArgs& a, const Tiling& tiling)
      : a_(a), m_(a.matrix), tiling_(tiling), partial_(static_cast<float*>(a.out)) {
    if (a.dtype != DType::Float32 && m_.inputs > width(min(a.rows, tiling.rows))) {
      partial_ = static_cast<float*>(scratch(Scratch::Sums, int64_t{a.rows} * m_.outputs * sizeof(float)));
    }
  }

  // Adds to `totals`, in which a row has the piece's panels side by side.
  virtual void add(const Piece& piece, Vec* totals) const = 0;

  // A strip's panels lie `strips` apart, so that going from one strip to the next reads long runs of memory in order.
  virtual void run_task(const Task& task) const {
    const int rows = task.end_row - task.first_row, step = width(rows);
    const int strips = divide_up(task.end_panel - task.first_panel, tiling_.panels);
    for (int input = 0; input < max(1, m_.inputs); input += step) {  // With no inputs, the bias is still written.
      for (int strip = 0; strip < strips; ++strip) {
        Piece piece{task.first_row, rows};
        for (int p = 0; p < tiling_.panels; ++p) {
          piece.panels[p] = min(task.first_panel + strip + p * strips, task.end_panel - 1);
        }
        add_strip(piece, divide_up(task.end_panel - piece.panels[0], strips), input, min(input + step, m_.inputs));
      }
    }
  }

  const LinearArgs& a_;
  const Matrix& m_;

 private:
  int width(int rows) const { return max(1, tiling_.elements / (rows * tiling_.depth)) * tiling_.depth; }

  // Calls `body(total, index in the output, column, count)` for each vector of the first `panels` that holds outputs.
  template <class Body>
  __attribute__((flatten)) void for_outputs(const Piece& piece, int panels, Vec* totals, const Body& body) const {
    const int64_t rows = piece.rows, pitch = tiling_.panels * kPanelVectors, outputs = m_.outputs;
    for (int v = 0; v < panels * kPanelVectors; ++v) {
      const int column = piece.panels[v / kPanelVectors] * kPanel + v % kPanelVectors * kLanes;
      const int64_t first = piece.first_row * outputs + column;
      if (column + kLanes <= outputs) {
        for (int r = 0; r < rows; ++r) body(totals[r * pitch + v], first + r * outputs, column, kLanes);
      } else if (column < outputs) {
        for (int r = 0; r < rows; ++r) body(totals[r * pitch + v], first + r * outputs, column, outputs - column);
      }
    }
  }

  void add_strip(Piece& piece, int panels, int begin, int end) const {
    Vec totals[kMostRows * kTilePanels * kPanelVectors];
    const bool whole = end - begin == m_.inputs, last = end == m_.inputs;
    const DType type = last ? a_.dtype : DType::Float32;
    char* const out = static_cast<char*>(last ? a_.out : partial_);
    const float *const bias = a_.bias, *const partial = partial_;
    const int size = size_of(type);
    __builtin_memset(totals, 0, round_up(piece.rows, tiling_.row_step) * tiling_.panels * kPanel * sizeof(float));
    for_outputs(piece, panels, totals, [=](Vec& total, int64_t index, int column, int count) {
      __builtin_prefetch(out + index * size, 1, 2);
      if (begin > 0 || bias) total = load(begin > 0 ? partial + index : bias + column, count);
    });
    for (piece.input = begin; piece.input < end; piece.input += tiling_.depth) {
      piece.depth = min(tiling_.depth, end - piece.input);
      piece.ahead = whole || piece.input + piece.depth < end ? tiling_.depth : m_.inputs - (piece.input - begin);
      for (int p = 0; p < tiling_.panels; ++p) {
        piece.weights[p] = m_.panels + panel_bytes(m_, int64_t{piece.panels[p]} * m_.inputs + piece.input);
      }
      add(piece, totals);
    }
    with_type(type, [&](auto zero) {
      for_outputs(piece, panels, totals, [=](Vec& total, int64_t index, int, int count) {
        store(reinterpret_cast<decltype(zero)*>(out) + index, total, count);
      });
    });
  }

  const Tiling tiling_;
  float* partial_;  // Takes the sums between one run of inputs and the next.
};

}  // namespace pinion::cpu::PINION_ISA
