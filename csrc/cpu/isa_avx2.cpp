#include <immintrin.h>

#define PINION_ISA avx2
#define PINION_LANES 8
#include "cpu/kernels.h"

namespace pinion::cpu::avx2 {

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Words widen(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
inline Vec from_half(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
inline Shorts to_half(Vec x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

}  // namespace pinion::cpu::avx2
