#ifdef __aarch64__

#define PINION_ISA neon_dot
#define PINION_DOT
#include "cpu/vec_neon.h"

#include "cpu/integer_linear.h"

namespace pinion::cpu::neon_dot {

inline Ints add_dots(Ints sums, Words codes, Words x) {
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
  return sums;
}

}  // namespace pinion::cpu::neon_dot

#endif
