// Products on AMX's tiles. A cache line of a panel is a row of the right-hand tile just as it lies.
#define PINION_ISA amx
#include "cpu/vec_avx512.h"

#include "cpu/bfloat_product.h"
#include "cpu/integer_inputs.h"

namespace pinion::cpu::amx {

constexpr int kTileRows = 16;

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Torch may shape them otherwise between our tasks.
class Tiles {
 public:
  Tiles(int rows, int input_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.bytes[tile] = tile == 4 || tile == 5 ? input_bytes : kCacheLine;
      shapes.rows[tile] = tile < 6 ? rows : input_bytes / 4;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }

  ~Tiles() { asm volatile("tilerelease"); }
};

template <int kTile>
void load_tile(const void* from, int64_t stride = kCacheLine) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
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
  explicit BFloatTiles(const LinearArgs& a) : BFloatProduct<kPanels, kDepth>(a, 1 << 18, min(a.rows, kTileRows)) {}

 private:
  void run_task(const Product::Task& task) const override {
    const Tiles tiles(min(this->a_.rows, kTileRows), kCacheLine);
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
      load_tile<4>(this->x(r, piece.input + k)), load_tile<6>(panels[0] + k / 2 * kCacheLine);
      add_bfloat_dots<0, 4, 6>();
      load_tile<7>(panels[1] + k / 2 * kCacheLine);
      add_bfloat_dots<1, 4, 7>();
      if (kTwo) {
        load_tile<5>(this->x(r + kTileRows, piece.input + k));
        add_bfloat_dots<2, 5, 6>(), add_bfloat_dots<3, 5, 7>();
      }
      fetcher.lines();
    }
    store_tile<0>(upper, kPitch), store_tile<1>(upper + 1, kPitch);
    if (kTwo) store_tile<2>(lower, kPitch), store_tile<3>(lower + 1, kPitch);
  }
};

#ifndef TUNE_FEW
#define TUNE_FEW 6, 128
#endif
#ifndef TUNE_MANY
#define TUNE_MANY 2, 512
#endif
#ifndef TUNE_INT
#define TUNE_INT 2
#endif
#ifndef TUNE_LAG
#define TUNE_LAG 2
#endif
#ifndef TUNE_FROM
#define TUNE_FROM 8
#endif

void bfloat_linear(const LinearArgs& a) {
  a.rows <= kTileRows ? BFloatTiles<TUNE_FEW>(a).run() : BFloatTiles<TUNE_MANY>(a).run();
}

// The tiles sum each block, and vectors scale those sums just as integer_linear.h does, so the bits are the same.
class IntegerTiles final : public Product {
 public:
  explicit IntegerTiles(const LinearArgs& a)
      : Product(a, {kPanels, kDepth, kMostRows, 1 << 19, kTileRows}), x_(a, kTileRows, 0) {}

 private:
  static constexpr int kPanels = TUNE_INT, kDepth = 576;
  // How many blocks the vectors stay behind the tiles, which take long to deliver.
  static constexpr int kLag = TUNE_LAG, kRing = 2 * kLag;
  using Codes = int8_t __attribute__((vector_size(kCacheLine)));

  void run_task(const Task& task) const override {
    const Tiles tiles(kTileRows, x_.block);
    Product::run_task(task);
  }

  void add(const Piece& piece, Vec* totals) const override {
    Vec scales[kDepth / kBlock][kPanels];
    load_scales<kPanels>(m_, piece, x_.block, scales);
    const int block = x_.block, blocks = piece.depth / block;
    // Unpacking counts as one more tile of rows.
    Fetcher<kPanels> fetcher(m_, piece, (divide_up(piece.rows, kTileRows) + 1) * kPanels * blocks);
    Codes codes[kPanels][kDepth / 4];
    for (int p = 0; p < kPanels; ++p) {
      for (int i = 0; i < piece.depth / 4;) {
        for (const int end = i + block / 4; i < end; i += 2) unpack(piece.weights + p, i, codes[p] + i);
        fetcher.lines();
      }
    }
    for (int r = 0; r < piece.rows; r += kTileRows) {
      for (int p = 0; p < kPanels; ++p) {
        Vec sums[kTileRows];
        Ints dots[kRing][kTileRows];
        PINION_UNROLL for (int i = 0; i < kTileRows; ++i) sums[i] = totals[(r + i) * kPanels + p];
        for (int b = 0; b < blocks + kLag; ++b) {
          if (b < blocks) {
            const char* const x = x_.codes(piece.first_row + r, piece.input + b * block);
            const Codes* const weights = codes[p] + b * block / 4;
            b % 2 ? multiply<1>(x, weights, dots[b % kRing]) : multiply<0>(x, weights, dots[b % kRing]);
            fetcher.lines();
          }
          if (const int done = b - kLag; done >= 0) {
            const IntegerInputs::Block* const inputs = x_.blocks(piece.first_row + r, piece.input + done * block);
            PINION_UNROLL for (int i = 0; i < kTileRows; ++i) {
              const Vec dot = __builtin_convertvector(dots[done % kRing][i], Vec);
              sums[i] = fma(dot, scales[done][p] * inputs[i].scale, sums[i]);
            }
          }
        }
        PINION_UNROLL for (int i = 0; i < kTileRows; ++i) totals[(r + i) * kPanels + p] = sums[i];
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

  // Tiles are not renamed as registers are, so two sets take turns.
  template <int kSet>
  __attribute__((always_inline)) static void multiply(const char* x, const Codes* codes, Ints* dots) {
    load_tile<4 + kSet>(x), load_tile<6 + kSet>(codes);
    set_integer_dots<kSet, 4 + kSet, 6 + kSet>();
    store_tile<kSet>(dots);
  }

  const IntegerInputs x_;
};

void integer_linear(const LinearArgs& a) {
  a.rows < TUNE_FROM ? avx512_vnni::integer_linear(a) : IntegerTiles(a).run();
}

}  // namespace pinion::cpu::amx
