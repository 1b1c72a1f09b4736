// Products on AMX's tiles. A cache line of a panel is a row of the right-hand tile just as it lies.
#define PINION_ISA amx
#include "cpu/vec_avx512.h"

#include "cpu/bfloat_product.h"
#include "cpu/integer_inputs.h"

namespace pinion::cpu::amx {

constexpr int kTileRows = 16;

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Other libraries share our threads, and some shape a
// thread's tiles only once, so theirs are put back. If there were none, that releases the tiles.
class Tiles {
 public:
  Tiles(int rows, int input_bytes) {
    Shapes shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.bytes[tile] = tile == 4 || tile == 5 ? input_bytes : kCacheLine;
      shapes.rows[tile] = tile < 6 ? rows : input_bytes / 4;
    }
    asm volatile("sttilecfg %0" : "=m"(before_));
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }

  ~Tiles() { asm volatile("ldtilecfg %0" ::"m"(before_)); }

 private:
  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } before_;
};

template <int kTile>
void load_tile(const void* from, int64_t stride = kCacheLine) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// For inputs, which pass through L1 and should not push the weights out.
template <int kTile>
void stream_tile(const void* from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(int64_t{kCacheLine}), "i"(kTile) : "memory");
}

template <int kTile>
void store_tile(void* to, int64_t stride = kCacheLine) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kInputs, int kWeights>
void add_bfloat_dots() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

template <int kSums, int kInputs, int kWeights>
void set_integer_dots() {
  asm volatile("tilezero %%tmm%c0\n tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

template <int kPanels, int kDepth>
class BFloatTiles final : public BFloatProduct<kPanels, kDepth> {
 public:
  explicit BFloatTiles(const LinearArgs& a) : BFloatProduct<kPanels, kDepth>(a, 1 << 19, min(a.rows, kTileRows)) {}

 private:
  void run_task(const Product::Task& task) const override {
    Tiles tiles(min(this->a_.rows, kTileRows), kCacheLine);
    Product::run_task(task);
  }

  void add_pairs(const Piece& piece, const char* const* panels, Vec* totals) const override {
    const int steps = divide_up(piece.rows, 2 * kTileRows) * kPanels / 2 * piece.depth / kBlock;
    Fetcher<kPanels> fetcher(this->m_, piece, steps);
    for (int r = 0; r < piece.rows; r += 2 * kTileRows) {
      for (int p = 0; p < kPanels; p += 2) {
        const auto add = piece.rows - r > kTileRows ? &BFloatTiles::add_tiles<true> : &BFloatTiles::add_tiles<false>;
        (this->*add)(piece, piece.first_row + r, panels + p, fetcher, totals + r * kPanels + p);
      }
    }
  }

  // Two panels, by one tile of rows or two.
  template <bool kTwo>
  void add_tiles(const Piece& piece, int r, const char* const* panels, Fetcher<kPanels>& fetcher, Vec* upper) const {
    constexpr int64_t kPitch = kPanels * sizeof(Vec);
    Vec* const lower = upper + kTileRows * kPanels;
    load_tile<0>(upper, kPitch), load_tile<1>(upper + 1, kPitch);
    if (kTwo) load_tile<2>(lower, kPitch), load_tile<3>(lower + 1, kPitch);
    for (int k = 0; k < piece.depth; k += kBlock) {
      stream_tile<4>(this->x(r, piece.input + k)), load_tile<6>(panels[0] + k / 2 * kCacheLine);
      add_bfloat_dots<0, 4, 6>();
      load_tile<7>(panels[1] + k / 2 * kCacheLine);
      add_bfloat_dots<1, 4, 7>();
      if (kTwo) {
        stream_tile<5>(this->x(r + kTileRows, piece.input + k));
        add_bfloat_dots<2, 5, 6>(), add_bfloat_dots<3, 5, 7>();
      }
      fetcher.lines();
    }
    store_tile<0>(upper, kPitch), store_tile<1>(upper + 1, kPitch);
    if (kTwo) store_tile<2>(lower, kPitch), store_tile<3>(lower + 1, kPitch);
  }
};

void bfloat_linear(const LinearArgs& a) {
  a.rows <= kTileRows ? BFloatTiles<6, 128>(a).run() : BFloatTiles<2, 512>(a).run();
}

// The tiles sum each block, and vectors scale those sums just as integer_linear.h does, so the bits are the same.
class IntegerTiles final : public Product {
 public:
  explicit IntegerTiles(const LinearArgs& a)
      : Product(a, {kPanels, kDepth, kMostRows, 1 << 19, kTileRows}), x_(a, kTileRows, 0) {}

 private:
  static constexpr int kPanels = 2, kDepth = 576;
  // Tiles and vectors take turns at this many blocks, whose sums stay in L1.
  static constexpr int kTurn = 3;
  using Codes = int8_t __attribute__((vector_size(kCacheLine)));
  using Dots = Ints[kTileRows];

  void run_task(const Task& task) const override {
    Tiles tiles(kTileRows, x_.block);
    Product::run_task(task);
  }

  void add(const Piece& piece, Vec* totals) const override {
    Vec scales[kDepth / kBlock][kPanels];
    load_scales<kPanels>(m_, piece, x_.block, scales);
    const int block = x_.block, blocks = piece.depth / block;
    Fetcher<kPanels> fetcher(m_, piece, (divide_up(piece.rows, 2 * kTileRows) + kPanels) * blocks);
    Codes codes[kPanels][kDepth / 4];
    for (int p = 0; p < kPanels; ++p) {
      for (int i = 0; i < piece.depth / 4;) {
        for (const int end = i + block / 4; i < end; i += 2) unpack(piece.weights + p, i, codes[p] + i);
        fetcher.lines();
      }
    }
    for (int r = 0; r < piece.rows; r += 2 * kTileRows) {
      const int row = piece.first_row + r, tiles = piece.rows - r > kTileRows ? 4 : 2;
      for (int first = 0; first < blocks; first += kTurn) {
        const int count = min(kTurn, blocks - first), input = piece.input + first * block;
        Dots dots[kTurn][4];
        for (int b = 0; b < count; ++b) {
          multiply(row, input + b * block, codes[0] + (first + b) * block / 4, tiles, dots[b]);
          fetcher.lines();
        }
        for (int tile = 0; tile < tiles; ++tile) {
          const int down = tile / kPanels * kTileRows, p = tile % kPanels;
          Vec sums[kTileRows], *const to = totals + (r + down) * kPanels + p;
          PINION_UNROLL for (int i = 0; i < kTileRows; ++i) sums[i] = to[i * kPanels];
          PINION_ROLLED for (int b = 0; b < count; ++b) {
            const IntegerInputs::Block* const inputs = x_.blocks(row + down, input + b * block);
            PINION_UNROLL for (int i = 0; i < kTileRows; ++i) {
              const Vec dot = __builtin_convertvector(dots[b][tile][i], Vec);
              sums[i] = fma(dot, scales[first + b][p] * inputs[i].scale, sums[i]);
            }
          }
          PINION_UNROLL for (int i = 0; i < kTileRows; ++i) to[i * kPanels] = sums[i];
        }
      }
    }
  }

  // Rows `i` and `i + 1` of a panel's tiles, as signed bytes.
  void unpack(const char* const* panel, int i, Codes* to) const {
    if (m_.bits == 4) {
      const Words words = load_words(panel, i / 2, 0);
      to[0] = (Codes)(words & 0x0f0f0f0f) - 8, to[1] = (Codes)(words >> 4 & 0x0f0f0f0f) - 8;
    } else {
      to[0] = (Codes)(load_words(panel, i, 0) ^ 0x80808080), to[1] = (Codes)(load_words(panel, i + 1, 0) ^ 0x80808080);
    }
  }

  // One block of both panels, by one tile of rows or two. The stores come last, since a load waits for those before it.
  __attribute__((always_inline)) void multiply(int row, int input, const Codes* codes, int tiles, Dots* dots) const {
    stream_tile<4>(x_.codes(row, input)), load_tile<6>(codes), load_tile<7>(codes + kDepth / 4);
    set_integer_dots<0, 4, 6>(), set_integer_dots<1, 4, 7>();
    if (tiles == 4) {
      stream_tile<5>(x_.codes(row + kTileRows, input));
      set_integer_dots<2, 5, 6>(), set_integer_dots<3, 5, 7>();
    }
    store_tile<0>(dots[0]), store_tile<1>(dots[1]);
    if (tiles == 4) store_tile<2>(dots[2]), store_tile<3>(dots[3]);
  }

  const IntegerInputs x_;
};

// One tile of rows does not repay unpacking the weights.
void integer_linear(const LinearArgs& a) {
  a.rows <= kTileRows ? avx512_vnni::integer_linear(a) : IntegerTiles(a).run();
}

}  // namespace pinion::cpu::amx
