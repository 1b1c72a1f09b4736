#pragma once

#include "cuda/launch.cuh"

namespace pinion::cuda {

__device__ inline void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

__device__ inline void load_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

// Word j of a quad's thread i becomes word i of its thread j. That turns pairs of sums into runs of 16 bytes.
__device__ __forceinline__ uint4 transpose_in_quad(uint4 x) {
  const auto swap = [](uint32_t& low, uint32_t& high, int step) {
    const bool upper = threadIdx.x & step;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, step);
    low = upper ? received : low, high = upper ? high : received;
  };
  swap(x.x, x.y, 1), swap(x.z, x.w, 1), swap(x.x, x.z, 2), swap(x.y, x.w, 2);
  return x;
}

// c[16, 8] += a[16, 16] times b[16, 8], each spread over a warp.
template <class T>
__device__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PINION_MMA(TYPE)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    PINION_MMA("f16");
  } else {
    PINION_MMA("bf16");
  }
#undef PINION_MMA
}

}  // namespace pinion::cuda
