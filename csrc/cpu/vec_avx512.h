// The vectors of AVX-512, and of its extensions.
#pragma once

#include <immintrin.h>

#define PINION_LANES 16
#define PINION_REGISTERS 32
#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

// The masked forms compile to the same instructions, and spare GCC 12 its false "uninitialized" warnings.
constexpr __mmask16 kAll = 0xffff;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec from_half(Shorts x) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)x); }
inline Shorts to_half(Vec x) { return (Shorts)_mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT); }

// One permutation moves each value to the high half of its lane, and its mask clears the low half.
inline Vec from_bfloat(Shorts x) {
  return (Vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(lane_numbers() << 16),
                                             _mm512_castsi256_si512((__m256i)x));
}

inline Bytes low_bytes(Words x) { return (Bytes)_mm512_maskz_cvtepi32_epi8(kAll, (__m512i)x); }

}  // namespace pinion::cpu::PINION_ISA
