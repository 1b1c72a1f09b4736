#define PINION_ISA avx512
#include "cpu/vec_avx512.h"

#include "cpu/kernels.h"

namespace pinion::cpu::avx512 {

inline Pairs multiply_pairs(Words codes, Words x) { return (Pairs)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x); }
inline Ints add_pairs(Pairs pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

}  // namespace pinion::cpu::avx512
