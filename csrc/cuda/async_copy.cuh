// Copies from global to shared memory that run while the thread goes on.
#pragma once

#include <cstdint>

namespace pinion::cuda {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline uint4 load_shared(uint32_t from) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(from));
  return x;
}

__device__ inline uint2 load_shared_pair(uint32_t from) {
  uint2 x;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "r"(from));
  return x;
}

__device__ inline void store_shared(uint32_t to, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

// Writes zeros, and reads nothing, unless `valid`.
__device__ inline void copy_16_bytes(uint32_t to, uint64_t from, bool valid) {
  asm volatile(
      "{\n.reg .pred skip;\n"
      "setp.eq.u32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;\n}" ::"r"(to),
      "l"(from), "r"(uint32_t{valid})
      : "memory");
}

// For data that is read once, and should give way in L2 to everything else.
__device__ inline void stream_16_bytes(uint32_t to, const void* from, bool valid = true) {
  asm volatile(
      "{\n.reg .b64 policy;\n.reg .pred skip;\nsetp.eq.u32 skip, %2, 0;\n"
      "createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, policy;\n}" ::"r"(to),
      "l"(from), "r"(uint32_t{valid})
      : "memory");
}

// Safe before `await_previous_kernel`, unlike a load: L2 sees every write.
__device__ inline void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Likewise, at any alignment.
__device__ inline void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

}  // namespace pinion::cuda
