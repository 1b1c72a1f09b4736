// Products in bfloat16 with AVX-512's dot products.
#define PINION_ISA avx512_bf16
#include "cpu/vec_avx512.h"

#include "cpu/bfloat_product.h"

namespace pinion::cpu::avx512_bf16 {

template <int kMostHeight, int kPanels, int kDepth>
class DotProduct final : public BFloatProduct<kPanels, kDepth> {
 public:
  explicit DotProduct(const LinearArgs& a) : BFloatProduct<kPanels, kDepth>(a, 1 << 17, 1) {}

 private:
  void add_pairs(const Piece& piece, const char* const* panels, Vec* totals) const override {
    Fetcher<kPanels> fetcher(this->m_, piece, divide_up(piece.rows, kMostHeight) * piece.depth / 2);
    for_tiles<kMostHeight>(piece.rows, [&](int r, auto height) {
      add_tile<height.value>(piece, piece.first_row + r, panels, fetcher, totals + r * kPanels);
    });
  }

  template <int kRows>
  __attribute__((noinline)) void add_tile(const Piece& piece, int first_row, const char* const* panels,
                                          Fetcher<kPanels>& shared, Vec* totals) const {
    Fetcher<kPanels> fetcher = shared;
    Vec sums[kRows * kPanels];
    PINION_UNROLL for (int i = 0; i < kRows * kPanels; ++i) sums[i] = totals[i];
    for (int64_t pair = 0; 2 * pair < piece.depth;) {
      const auto* x = reinterpret_cast<const uint32_t*>(this->x(first_row, piece.input + 2 * pair));
      PINION_ROLLED for (const int64_t end = pair + kBlock / 2; pair < end; ++pair, ++x) {
        if (kMostHeight > 1) fetcher.line();  // The hardware keeps up with one row's streams.
        Words weights[kPanels];
        PINION_UNROLL for (int p = 0; p < kPanels; ++p) weights[p] = load_words(panels, pair, p);
        PINION_UNROLL for (int r = 0; r < kRows; ++r) {
          const Words values = Words{} + x[r * kCacheLine / 4];
          PINION_UNROLL for (int p = 0; p < kPanels; ++p) {
            sums[r * kPanels + p] = add_dots(sums[r * kPanels + p], weights[p], values);
          }
        }
      }
    }
    PINION_UNROLL for (int i = 0; i < kRows * kPanels; ++i) totals[i] = sums[i];
    shared = fetcher;
  }

  static Vec add_dots(Vec sums, Words weights, Words x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

void bfloat_linear(const LinearArgs& a) {
  a.rows == 1 ? DotProduct<1, kStreams, 128>(a).run() : DotProduct<8, kTilePanels, 192>(a).run();
}

}  // namespace pinion::cpu::avx512_bf16
