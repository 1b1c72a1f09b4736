// The instruction sets that this CPU has.
#pragma once

#include <vector>

#include "cpu/runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace pinion::cpu {

struct Isa {
  const char* name;
  const Kernels* kernels;
  Linear* integer_linear;
  Linear* bfloat_linear = nullptr;
};

#if defined(__x86_64__)
// Linux lends the tile registers only to a process that asks. The leave covers all its threads, and is inherited by fork.
inline bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

inline void add_native_isas(std::vector<Isa>& isas) {
  // Not every compiler has names for the newer features.
  unsigned unused, ecx = 0, edx = 0, eax = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &ecx, &edx);
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // BF16, TILE and INT8
  const bool vnni = ecx >> 11 & 1, short_vnni = eax >> 4 & 1, bf16 = eax >> 5 & 1, tiles = (edx & kAmx) == kAmx;

  __builtin_cpu_init();
  // No CPU has AVX2 and FMA without F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    const Kernels* const base = &avx512::kernels;
    if (vnni && bf16 && tiles && may_use_tiles()) isas.push_back({"amx", base, amx::integer_linear, amx::bfloat_linear});
    if (vnni && bf16) isas.push_back({"avx512_bf16", base, avx512_vnni::integer_linear, avx512_bf16::bfloat_linear});
    if (vnni) isas.push_back({"avx512_vnni", base, avx512_vnni::integer_linear});
    isas.push_back({"avx512", base, avx512::integer_linear});
  }
  if (short_vnni) isas.push_back({"avx2_vnni", &avx2::kernels, avx2_vnni::integer_linear});
  isas.push_back({"avx2", &avx2::kernels, avx2::integer_linear});
}
#elif defined(__aarch64__)
inline void add_native_isas(std::vector<Isa>& isas) {
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back({"neon_dot", &neon::kernels, neon_dot::integer_linear});
  isas.push_back({"neon", &neon::kernels, neon::integer_linear});
}
#else
inline void add_native_isas(std::vector<Isa>&) {}
#endif

// Best first.
inline std::vector<Isa> detect_isas() {
  std::vector<Isa> isas;
  add_native_isas(isas);
  isas.push_back({"portable", &portable::kernels, portable::integer_linear});
  return isas;
}

}  // namespace pinion::cpu
