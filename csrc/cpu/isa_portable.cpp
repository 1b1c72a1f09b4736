#define PINION_ISA portable
#define PINION_LANES 4
#define PINION_REGISTERS 16
#include "cpu/kernels.h"

namespace pinion::cpu::portable {

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
inline Vec from_bfloat(Shorts x) { return (Vec)(widen(x) << 16); }

inline Vec from_half(Shorts x) {
  const Words bits = widen(x), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112u << 23);
  // 0.5 has the unit in the last place of a subnormal half, 2^-24.
  const Words subnormal = (Words)((Vec)(magnitude | 0x3f000000) - 0.5f);
  const Words result = magnitude < 0x0400 ? subnormal : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return (Vec)(result | (bits & 0x8000) << 16);
}

inline Shorts to_half(Vec x) {
  const Words magnitude = (Words)x & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Vec)magnitude + 0.5f) - 0x3f000000;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words result = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : special;
  return __builtin_convertvector(result | ((Words)x >> 16 & 0x8000), Shorts);
}

inline Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }

inline Pairs multiply_pairs(Words codes, Words x) {
  using Unsigned = uint16_t __attribute__((vector_size(4 * kLanes)));
  const Unsigned both = (Unsigned)codes;
  return (Pairs)(both & 0xff) * ((Pairs)((Unsigned)x << 8) >> 8) + (Pairs)(both >> 8) * ((Pairs)x >> 8);
}

inline Ints add_pairs(Pairs pairs) { return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16); }

}  // namespace pinion::cpu::portable
