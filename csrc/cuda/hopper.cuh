// Instructions that only sm_90a has: warpgroup matrix products.
#pragma once

#include "cuda/barriers.cuh"

namespace pinion::cuda {

// Shows the compiler that a value is the same across the warp, so that branches on it do not stall wgmma.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Makes this thread's writes to shared memory visible to wgmma.
__device__ inline void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Stops the compiler from moving work on registers across the start or end of a product that uses them.
template <int kGroups>
__device__ void pin(float (&values)[kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) asm volatile("" : "+f"(values[i / 4][i % 4])::"memory");
}

template <int kGroups>
__device__ void pin(uint32_t (&values)[kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) asm volatile("" : "+r"(values[i / 4][i % 4])::"memory");
}

// Describes a SharedTile, `offset` bytes in: the 128-byte swizzle, with this many bytes to each 8 rows.
template <int kEightRowsBytes = 1024, class Tile>
__device__ uint64_t descriptor(const Tile& tile, int offset) {
  // In a cluster, an address's high bits name the block.
  const uint32_t low = (tile.base >> 4 & 0x3fff) + ((offset >> 4) | (Tile::kPanelBytes >> 4 << 16));
  return uint64_t{1} << 62 | uint64_t{kEightRowsBytes >> 4} << 32 | low;
}

// clang-format off
#define PINION_GROUP(MODE, g) MODE(d[g][0]), MODE(d[g][1]), MODE(d[g][2]), MODE(d[g][3])
#define PINION_16_COLUMNS(MODE, g) PINION_GROUP(MODE, g), PINION_GROUP(MODE, g + 1)
#define PINION_32_COLUMNS(MODE, g) PINION_16_COLUMNS(MODE, g), PINION_16_COLUMNS(MODE, g + 2)
#define PINION_64_COLUMNS(MODE, g) PINION_32_COLUMNS(MODE, g), PINION_32_COLUMNS(MODE, g + 4)
#define PINION_128_COLUMNS(MODE) PINION_64_COLUMNS(MODE, 0), PINION_64_COLUMNS(MODE, 8)
#define PINION_256_COLUMNS(MODE) PINION_128_COLUMNS(MODE), PINION_64_COLUMNS(MODE, 16), PINION_64_COLUMNS(MODE, 24)
#define PINION_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PINION_FIRST_16 PINION_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PINION_FIRST_32 PINION_FIRST_16 ", "                                                                        \
                        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PINION_FIRST_64 PINION_FIRST_32 ", "                                                                        \
                        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "          \
                        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PINION_FIRST_128 PINION_FIRST_64 ", "                                                                       \
                        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "          \
                        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "          \
                        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, "          \
                        "%110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, "      \
                        "%124, %125, %126, %127"
#define PINION_WGMMA(SHAPE, OPERANDS, ...)                                                                          \
  if constexpr (std::is_same_v<T, Half>) {                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".f32.f16.f16 " OPERANDS ";" : __VA_ARGS__);                 \
  } else {                                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".f32.bf16.bf16 " OPERANDS ";" : __VA_ARGS__);               \
  }

// d (+)= a[64, 16] times the transpose of b[N, 16], both in shared memory.
#define PINION_PRODUCT(N, D, COLUMNS, INPUTS)                                                                       \
  template <class T>                                                                                                \
  __device__ void multiply_transposed(float (&d)[N / 8][4], uint64_t a, uint64_t b, bool accumulate) {              \
    if (accumulate) {                                                                                               \
      PINION_WGMMA("m64n" #N "k16", "{" D "}, " INPUTS ", 1, 1, 1, 0, 0", COLUMNS("+f") : "l"(a), "l"(b))           \
    } else {                                                                                                        \
      PINION_WGMMA("m64n" #N "k16", "{" D "}, " INPUTS ", 0, 1, 1, 0, 0", COLUMNS("=f") : "l"(a), "l"(b))           \
    }                                                                                                               \
  }
#define PINION_80_COLUMNS(MODE) PINION_64_COLUMNS(MODE, 0), PINION_16_COLUMNS(MODE, 8)
#define PINION_NARROW_COLUMNS(MODE) PINION_32_COLUMNS(MODE, 0)
#define PINION_PANEL_COLUMNS(MODE) PINION_64_COLUMNS(MODE, 0)
PINION_PRODUCT(32, PINION_FIRST_16, PINION_NARROW_COLUMNS, "%16, %17")
PINION_PRODUCT(64, PINION_FIRST_32, PINION_PANEL_COLUMNS, "%32, %33")
PINION_PRODUCT(80, PINION_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39", PINION_80_COLUMNS, "%40, %41")
PINION_PRODUCT(128, PINION_FIRST_64, PINION_128_COLUMNS, "%64, %65")

// The same with a in registers.
template <class T>
__device__ void multiply_transposed(float (&d)[16][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
#define PINION_OPERANDS "{" PINION_FIRST_64 "}, {%64, %65, %66, %67}, %68, "
#define PINION_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  if (accumulate) {
    PINION_WGMMA("m64n128k16", PINION_OPERANDS "1, 1, 1, 0", PINION_128_COLUMNS("+f") : PINION_A_AND_B)
  } else {
    PINION_WGMMA("m64n128k16", PINION_OPERANDS "0, 1, 1, 0", PINION_128_COLUMNS("=f") : PINION_A_AND_B)
  }
}

// The same with b[256, 16].
template <class T>
__device__ void multiply_transposed(float (&d)[32][4], uint64_t a, uint64_t b, bool accumulate) {
#define PINION_WIDE_WGMMA(TYPE)                                                                                     \
  asm volatile("{\n.reg .pred add;\nsetp.ne.u32 add, %130, 0;\n"                                                    \
               "wgmma.mma_async.sync.aligned.m64n256k16.f32." TYPE "." TYPE " {" PINION_FIRST_128 "}, "             \
               "%128, %129, add, 1, 1, 0, 0;\n}" : PINION_256_COLUMNS("+f") : "l"(a), "l"(b), "r"(uint32_t{accumulate}))
  if constexpr (std::is_same_v<T, Half>) {
    PINION_WIDE_WGMMA("f16");
  } else {
    PINION_WIDE_WGMMA("bf16");
  }
}

// d += a[64, 16], in registers, times b[16, 8 * kGroups], in shared memory. That may hold the transpose of b instead.
template <class T, bool kTransposed = false, int kGroups>
__device__ void multiply(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
#define PINION_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposed ? 0 : 1)
  if constexpr (kGroups == 32) {
    PINION_WGMMA("m64n256k16", "{" PINION_FIRST_128 "}, {%128, %129, %130, %131}, %132, 1, 1, 1, %133",
                 PINION_256_COLUMNS("+f") : PINION_INPUTS)
  } else if constexpr (kGroups == 16) {
    PINION_WGMMA("m64n128k16", "{" PINION_FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69",
                 PINION_128_COLUMNS("+f") : PINION_INPUTS)
  } else if constexpr (kGroups == 8) {
    PINION_WGMMA("m64n64k16", "{" PINION_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37",
                 PINION_64_COLUMNS("+f", 0) : PINION_INPUTS)
  } else if constexpr (kGroups == 4) {
    PINION_WGMMA("m64n32k16", "{" PINION_FIRST_16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, %21",
                 PINION_32_COLUMNS("+f", 0) : PINION_INPUTS)
  } else {
    static_assert(kGroups == 2);
    PINION_WGMMA("m64n16k16", "{" PINION_FIRST_8 "}, {%8, %9, %10, %11}, %12, 1, 1, 1, %13",
                 PINION_16_COLUMNS("+f", 0) : PINION_INPUTS)
  }
}
// clang-format on

}  // namespace pinion::cuda
