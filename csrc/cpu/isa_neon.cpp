// Needs nothing past armv8-a, so every 64-bit Arm processor runs it.
#ifdef __aarch64__

#define PINION_ISA neon
#include "cpu/vec_neon.h"

#include "cpu/kernels.h"

namespace pinion::cpu::neon {

inline Pairs multiply_pairs(Words codes, Words x) {
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)x;
  return vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}

inline Ints add_pairs(Pairs pairs) { return vpaddlq_s16(pairs); }

}  // namespace pinion::cpu::neon

#endif
