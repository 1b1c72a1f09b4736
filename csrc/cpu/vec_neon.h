// The vectors of NEON, and of its extensions.
#pragma once

// On Arm, GCC orders instructions before it assigns registers. That gathers a tile's loads, and spills its sums.
#ifndef __clang__
#pragma GCC optimize("no-schedule-insns")
#endif

#include <arm_neon.h>

#define PINION_LANES 4
#define PINION_REGISTERS 32
#define PINION_NEON
#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec from_bfloat(Shorts x) { return (Vec)vshll_n_u16((uint16x4_t)x, 16); }
inline Vec from_half(Shorts x) { return vcvt_f32_f16((float16x4_t)x); }
inline Shorts to_half(Vec x) { return (Shorts)vcvt_f16_f32(x); }

inline Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }

}  // namespace pinion::cpu::PINION_ISA
