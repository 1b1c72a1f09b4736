#define PINION_ISA avx2
#include "cpu/vec_avx2.h"

#include "cpu/kernels.h"

namespace pinion::cpu::avx2 {

inline Pairs multiply_pairs(Words codes, Words x) { return (Pairs)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x); }
inline Ints add_pairs(Pairs pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

}  // namespace pinion::cpu::avx2
