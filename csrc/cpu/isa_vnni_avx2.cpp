#define PINION_ISA avx2_vnni
#define PINION_DOT
#include "cpu/vec_avx2.h"

#include "cpu/integer_linear.h"

namespace pinion::cpu::avx2_vnni {

inline Ints add_dots(Ints sums, Words codes, Words x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(x));
  return sums;
}

}  // namespace pinion::cpu::avx2_vnni
