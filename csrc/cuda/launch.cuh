// Launching kernels, and the small device helpers that all of them share.
#pragma once

#include <type_traits>

#include "cuda/kernels.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "Pinion's kernels need compute capability 8.0 or later. Remove older entries from TORCH_CUDA_ARCH_LIST."
#endif

namespace pinion::cuda {

constexpr unsigned kWholeWarp = 0xffffffff;

// The least that any supported GPU gives a block: 8.6, 8.9 and 12.0.
constexpr int kPortableSharedBytes = 99 * 1024;
constexpr int kAllSharedBytes = -1;  // As much as the GPU at hand gives one.

template <class Int>
__host__ __device__ constexpr Int divide_up(Int a, int b) {
  return (a + b - 1) / b;
}

inline int device_attribute(const Queue& queue, cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, queue.device));
  return value;
}

inline int multiprocessors(const Queue& queue) { return device_attribute(queue, cudaDevAttrMultiProcessorCount); }

// From 9.0 on, `launch` lets a kernel start while the one before it still runs, which hides the gaps between the short
// kernels of a decode step. So every kernel calls this before it touches global memory. After a plain launch it returns
// at once.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this or ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Admits first, so that a matrix product behind a short kernel can begin its prefetch.
__device__ inline void join_queue() { admit_next_kernel(), await_previous_kernel(); }

struct Image {
  int architecture, max_threads;
};

// Prepares a kernel once on each device, and describes the build of it that the driver chose there.
template <auto kKernel, int kSharedBytes>
Image prepare(const Queue& queue) {
  static int known[128];  // torch numbers devices with a signed byte.
  int packed = __atomic_load_n(&known[queue.device], __ATOMIC_ACQUIRE);
  if (packed == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kKernel));
    const int bytes = kSharedBytes == kAllSharedBytes ? device_attribute(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin)
                                                      : kSharedBytes;
    if (bytes > 0) check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    packed = attributes.ptxVersion << 16 | attributes.maxThreadsPerBlock;
    __atomic_store_n(&known[queue.device], packed, __ATOMIC_RELEASE);
  }
  return {packed >> 16, packed & 0xffff};
}

// From 9.0 on, a `cluster` of neighbouring blocks runs together, and they reach each other's shared memory.
template <auto kKernel, int kMostSharedBytes, class... Args>
void launch_clusters(const Queue& queue, dim3 grid, unsigned cluster, dim3 block, size_t shared_bytes,
                     const Args&... args) {
  static_assert(((divide_up(sizeof(Args), 16) * 16) + ... + 0) <= 4096, "drivers before 530 take no more arguments");
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  // The build decides and not the GPU: older PTX, compiled by the driver for a newer GPU, does not wait.
  if (prepare<kKernel, kMostSharedBytes>(queue).architecture >= 90 && queue.dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster, 1, 1};
  }
  const cudaLaunchConfig_t config{grid, block, shared_bytes, queue.stream, attributes, count};
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

template <auto kKernel, int kMostSharedBytes, class... Args>
void launch_sharing(const Queue& queue, dim3 grid, dim3 block, size_t shared_bytes, const Args&... args) {
  launch_clusters<kKernel, kMostSharedBytes>(queue, grid, 1, block, shared_bytes, args...);
}

template <auto kKernel, int kSharedBytes = 0, class... Args>
void launch(const Queue& queue, dim3 grid, dim3 block, const Args&... args) {
  launch_sharing<kKernel, kSharedBytes>(queue, grid, block, kSharedBytes, args...);
}

template <class Body>
void with_16_bit_type(DType dtype, const Body& body) {
  dtype == DType::Float16 ? body(Half{}) : body(BFloat{});
}

template <class Body>
void with_type(DType dtype, const Body& body) {
  dtype == DType::Float32 ? body(float{}) : with_16_bit_type(dtype, body);
}

// Whether all of some pointers, strides and lengths fall on 16-byte boundaries.
class Alignment {
 public:
  explicit Alignment(DType dtype) : element_size_(dtype == DType::Float32 ? 4 : 2) {}

  template <class... Things>
  bool holds(const Things&... things) const {
    return (bytes(things) | ...) % 16 == 0;
  }

 private:
  uint64_t bytes(const void* pointer) const { return reinterpret_cast<uintptr_t>(pointer); }
  uint64_t bytes(int64_t elements) const { return elements * element_size_; }
  uint64_t bytes(const Rows& rows) const { return bytes(rows.data) | bytes(rows.stride); }

  int element_size_;
};

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(BFloat x) { return __uint_as_float(uint32_t(x) << 16); }
__device__ inline float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(uint16_t(x)));
  return wide;
}

template <class T>
__device__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ T narrow(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return T(uint16_t(narrow_pair<T>(x, 0)));
  }
}

// Elements that move in one access. 16-bit ones stay two to a register until they are used.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  using Element = T;
  static constexpr int kSize = kCount;
  static constexpr bool kPaired = sizeof(T) == 2 && kCount > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? kCount / 2 : kCount];

  __device__ float operator[](int i) const {
    if constexpr (kPaired) {
      return widen(T(uint16_t(words[i / 2] >> i % 2 * 16)));
    } else {
      return widen(words[i]);
    }
  }

  template <class Value>
  __device__ static Pack of(const Value& value) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kCount; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        pack.words[i / 2] = narrow_pair<T>(value(i), value(i + 1));
      } else {
        pack.words[i] = narrow<T>(value(i));
      }
    }
    return pack;
  }
};

// Calls `body` with a Pack of 16 bytes where the arguments allow it, and of one element elsewhere.
template <class Body>
void with_pack(DType dtype, bool aligned, const Body& body) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    aligned ? body(Pack<T, 16 / sizeof(T)>{}) : body(Pack<T, 1>{});
  });
}

template <class T>
__device__ T* row(const Rows& rows, int64_t index) {
  return static_cast<T*>(rows.data) + index * rows.stride;
}

template <class P>
__device__ P* packed_row(const Rows& rows, int64_t index) {
  return reinterpret_cast<P*>(row<typename P::Element>(rows, index));
}

}  // namespace pinion::cuda
