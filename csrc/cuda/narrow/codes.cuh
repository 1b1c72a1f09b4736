// Turns codes into 16-bit weights by moving bits, since the conversion instructions are too slow to keep up with
// memory.
#pragma once

#include "cuda/launch.cuh"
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

// Arithmetic on two 16-bit numbers in a word.
template <class T>
struct Pairs {
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr int kFractionBits = kHalf ? 10 : 7, kBias = kHalf ? 15 : 127;
  static constexpr uint32_t kSigns = 0x80008000;

  static constexpr uint32_t power_of_two(int exponent) {
    return (uint32_t(kBias + exponent) << kFractionBits) * 0x10001;
  }

  __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (kHalf) {
      asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    } else {
      asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    }
    return c;
  }
  __device__ static uint32_t multiply(uint32_t a, uint32_t b) { return fma(a, b, kSigns); }
};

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
    // The fields go to their places in T, and the scale makes up for T's larger bias.
    constexpr int kShift = P::kFractionBits - 3;
    scale = P::multiply(scale, P::power_of_two(P::kBias - 7));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t extended;  // Two bytes, each with its sign above it.
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(i < 2 ? codes.x : codes.y), "r"(i % 2 ? 0xb3a2 : 0x9180));
      weights[i] = P::multiply((extended << kShift) & (P::kSigns | 0x007f007f << kShift), scale);
    }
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
