// E4M3 numbers, by moving bits. The conversion instructions are slow, and missing from 8.0's code, which 8.9 runs.
#pragma once

#include "cuda/launch.cuh"

namespace pinion::cuda {

// A float32 whose low exponent and high fraction bits are those of a narrow number is that number over its bias.
constexpr float kFp8Bias = 0x1p120f;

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

__device__ inline float widen(Fp8 x) {
  return __uint_as_float((uint32_t(x) & 128) << 24 | (uint32_t(x) & 127) << 20) * kFp8Bias;
}

// To the nearest, or to the even one of two. `x` must be within kLargestFp8.
__device__ inline uint32_t to_fp8(float x) {
  const uint32_t bits = __float_as_uint(x * (1 / kFp8Bias));
  return (bits >> 24 & 128) | ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20 & 127);
}

// What `widen_fp8` takes for a pair of scales. It makes up for T's larger bias, so a scale must be under 256.
template <class T>
__device__ uint32_t fp8_factors(uint32_t scales) {
  return Pairs<T>::multiply(scales, Pairs<T>::power_of_two(Pairs<T>::kBias - 7));
}

// The `low`th and `high`th of four codes, scaled. Their fields go to their places in T.
template <class T>
__device__ uint32_t widen_fp8(uint32_t codes, int low, int high, uint32_t factors) {
  constexpr int kShift = Pairs<T>::kFractionBits - 3;
  uint32_t extended;  // Two bytes, each with its sign above it.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(0x8080 + high * 0x1100 + low * 0x11));
  return Pairs<T>::multiply((extended << kShift) & (Pairs<T>::kSigns | 0x007f007f << kShift), factors);
}

// Widens eight codes at a time, by the scales that it was made from.
template <class T>
class Fp8Columns {
 public:
  Fp8Columns() = default;
  __device__ explicit Fp8Columns(const T* scales) {
    const uint4 s = __ldg(reinterpret_cast<const uint4*>(scales));
    factors_ = {fp8_factors<T>(s.x), fp8_factors<T>(s.y), fp8_factors<T>(s.z), fp8_factors<T>(s.w)};
  }

  __device__ uint4 operator()(uint32_t first, uint32_t second) const {
    return {widen_fp8<T>(first, 0, 1, factors_.x), widen_fp8<T>(first, 2, 3, factors_.y),
            widen_fp8<T>(second, 0, 1, factors_.z), widen_fp8<T>(second, 2, 3, factors_.w)};
  }

 private:
  uint4 factors_;
};

// A head's line of Cache::coding.
template <class T, class Args>
__device__ const T* coding(const Args& a, CodingLine which, int kv_head) {
  return static_cast<const T*>(a.cache.coding) + (which * a.kv_heads + kv_head) * a.head_size;
}

}  // namespace pinion::cuda
