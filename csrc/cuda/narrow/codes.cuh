// Turns codes into 16-bit weights by moving bits, since the conversion instructions are too slow to keep up with
// memory.
#pragma once

#include "cuda/fp8.cuh"
#include "cuda/narrow/kernels.h"

namespace pinion::cuda {

// A thread's four pairs of inputs from a unit of one output.
template <Code kCode>
using Codes = std::conditional_t<has_4_bits(kCode), uint32_t, uint2>;

template <class Body>
void with_code(Code code, const Body& body) {
  switch (code) {
    case Code::Int4: return body(std::integral_constant<Code, Code::Int4>{});
    case Code::Int8: return body(std::integral_constant<Code, Code::Int8>{});
    case Code::Fp8: return body(std::integral_constant<Code, Code::Fp8>{});
    case Code::Fp4: return body(std::integral_constant<Code, Code::Fp4>{});
  }
}

// Both halves of `scale`, and of `zero`, are equal. Each weight is rounded once.
template <class T, Code kCode>
__device__ void decode(uint32_t (&weights)[4], Codes<kCode> codes, uint32_t scale, uint32_t zero) {
  using P = Pairs<T>;
  if constexpr (kCode == Code::Int4) {
    // The last place of this number is worth 1, so a code in its low bits is added to it.
    constexpr uint32_t kBase = P::power_of_two(P::kFractionBits), kOne = P::power_of_two(0);
    const uint32_t offset = P::fma(zero, kOne | P::kSigns, kBase | P::kSigns);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t based;  // (a & b) | c, which the compiler would make two instructions.
      asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(based) : "r"(codes >> 4 * i), "n"(0x000f000f), "r"(kBase));
      weights[i] = P::multiply(P::fma(based, kOne, offset), scale);
    }
  } else if constexpr (kCode == Code::Int8) {
    // The same in float32, as bfloat16 has too few places.
    const float offset = 0x1p23f + widen(T(uint16_t(zero)));
    const auto at = [&](int i) {
      return __uint_as_float(__byte_perm(i < 4 ? codes.x : codes.y, 0x4b000000, 0x7440 + i % 4)) - offset;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = P::multiply(narrow_pair<T>(at(2 * i), at(2 * i + 1)), scale);
  } else if constexpr (kCode == Code::Fp8) {
    scale = fp8_factors<T>(scale);
#pragma unroll
    for (int i = 0; i < 8; i += 2) weights[i / 2] = widen_fp8<T>(i < 4 ? codes.x : codes.y, i % 4, i % 4 + 1, scale);
  } else {
    scale = P::multiply(scale, P::power_of_two(P::kBias - 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t sizes = (codes >> 4 * i & 0x00070007) << (P::kFractionBits - 1);
      weights[i] = P::multiply(sizes | (codes << (12 - 4 * i) & P::kSigns), scale);
    }
  }
}

}  // namespace pinion::cuda
