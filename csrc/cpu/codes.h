// Turns the words of a narrow matrix into float32 weights.
#pragma once

#include "cpu/product.h"

namespace pinion::cpu::PINION_ISA {

template <Coding kCoding>
constexpr int kCodeBits = bits_of(kCoding);

template <class Body>
void with_coding(Coding coding, const Body& body) {
  switch (coding) {
    case Coding::BFloat16: return body(Constant<Coding::BFloat16>{});
    case Coding::Fp8: return body(Constant<Coding::Fp8>{});
    case Coding::Int8: return body(Constant<Coding::Int8>{});
    case Coding::Fp4: return body(Constant<Coding::Fp4>{});
    default: return body(Constant<Coding::Int4>{});
  }
}

// Vector `v` of the `index`th word of each output in a piece.
__attribute__((always_inline)) inline Words load_words(const char* const* panels, int64_t index, int v) {
  const auto* words = reinterpret_cast<const uint32_t*>(panels[v / kPanelVectors]);
  return load_bits<Words>(words + index * kPanel + v % kPanelVectors * kLanes, kLanes);
}

// Walks through the groups of a piece's scales or zero points, and fetches those of the next piece.
template <int kPanels>
class Groups {
 public:
  Groups(const Matrix& m, const Piece& piece)
      : m_(m), left_(m.group - piece.input % m.group), ahead_(divide_up(piece.ahead, m.group) * kPanel) {
    const int64_t groups = m.inputs / m.group, first = piece.input / m.group;
    for (int p = 0; p < kPanels; ++p) starts_[p] = (piece.panels[p] * groups + first) * kPanel;
  }

  void advance(int inputs) {
    if ((left_ -= inputs) == 0) left_ = m_.group, offset_ += kPanel;
  }

  void scales(Vec* to) const {
    with_type(m_.type, [&](auto zero) { read(static_cast<const decltype(zero)*>(m_.scales), to); });
  }

  void zeros(Vec* to) const { read(m_.zeros, to); }

 private:
  template <class T>
  void read(const T* table, Vec* to) const {
    PINION_UNROLL for (int p = 0; p < kPanels; ++p) {
      const T* const from = table + offset_ + starts_[p];
      __builtin_prefetch(from + ahead_);
      PINION_UNROLL for (int v = 0; v < kPanelVectors; ++v) to[p * kPanelVectors + v] = load(from + v * kLanes);
    }
  }

  const Matrix& m_;
  int left_;
  int64_t ahead_, offset_ = 0, starts_[kPanels];
};

// An integer below this can be written straight into the low bits of this float.
constexpr float kTwoTo23 = 8388608.f;

// The `i`th weight of each word. `zero` has kTwoTo23 added.
template <Coding kCoding>
__attribute__((always_inline)) inline Vec decode(Words words, int i, Vec scale, Vec zero) {
  constexpr int kBits = kCodeBits<kCoding>;
  const int shift = kBits == 4 ? i % 4 * 8 + i / 4 * 4 : 8 * i;
  if constexpr (kCoding == Coding::BFloat16) {
    return (Vec)(i == 0 ? words << 16 : words & 0xffff0000);
  } else if constexpr (kCoding == Coding::Fp8 || kCoding == Coding::Fp4) {
    // Not through a subnormal float, which some processors take a hundred cycles to multiply.
    constexpr int kExponentBits = kBits / 2, kBias = (1 << (kExponentBits - 1)) - 1;
    constexpr float kLeastNormal = 2.f / (1 << kBias);
    const Words top = words << (32 - kBits - shift);
    const Words magnitude = top >> (8 - kExponentBits) & ((1 << (kBits - 1)) - 1) << (24 + kExponentBits - kBits);
    const Vec normal = (Vec)(magnitude + ((127u - kBias) << 23));
    return (Vec)((Words)min(normal, fma(normal, splat(2.f), splat(-kLeastNormal))) | (top & 0x80000000)) * scale;
  } else {
    return ((Vec)((words >> shift & ((1 << kBits) - 1)) | (Words)splat(kTwoTo23)) - zero) * scale;
  }
}

// Calls `visit(k, v, weight, next)` with vector `v` of a piece's weights for the inputs `k` and `k + 1`, in order.
template <Coding kCoding, int kPanels, class Visit>
__attribute__((always_inline, flatten)) inline void for_weights(const Matrix& m, const Piece& piece,
                                                                const Visit& visit) {
  constexpr int kVectors = kPanels * kPanelVectors, kPerWord = 32 / kCodeBits<kCoding>;
  Fetcher<kPanels> fetcher(m, piece, piece.depth / kPerWord);
  Groups<kPanels> groups(m, piece);
  Vec scales[kVectors] = {}, zeros[kVectors];
  for (int64_t k = 0, depth = piece.depth; k < depth; groups.advance(kBlock)) {
    if (kCoding != Coding::BFloat16) groups.scales(scales);
    for (Vec& zero : zeros) zero = splat(1 << (kCodeBits<kCoding> - 1));
    if (m.zeros) groups.zeros(zeros);
    for (Vec& zero : zeros) zero += kTwoTo23;
    PINION_ROLLED for (const int64_t end = k + kBlock; k < end; k += kPerWord) {
      fetcher.line();
      PINION_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words words = load_words(piece.weights, uint64_t(k) / kPerWord, v);
        PINION_UNROLL for (int i = 0; i < kPerWord; i += 2) {
          visit(k + i, v, decode<kCoding>(words, i, scales[v], zeros[v]),
                decode<kCoding>(words, i + 1, scales[v], zeros[v]));
        }
      }
    }
  }
}

}  // namespace pinion::cpu::PINION_ISA
