#define PINION_ISA avx512_vnni
#define PINION_DOT
#include "cpu/vec_avx512.h"

#include "cpu/integer_linear.h"

namespace pinion::cpu::avx512_vnni {

inline Ints add_dots(Ints sums, Words codes, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
}

}  // namespace pinion::cpu::avx512_vnni
