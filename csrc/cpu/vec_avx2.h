// The vectors of AVX2, and of its extensions.
#pragma once

#include <immintrin.h>

#define PINION_LANES 8
#define PINION_REGISTERS 16
#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec from_half(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
inline Shorts to_half(Vec x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

// The load does the broadcast, so this costs one shuffle where widening and shifting would cost two operations.
inline Vec from_bfloat(Shorts x) {
  const Words high_halves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                             0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (__m256i)high_halves);
}

inline Bytes low_bytes(Words x) {
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
}

}  // namespace pinion::cpu::PINION_ISA
