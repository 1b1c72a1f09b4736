// Describes tensors of 16-bit elements to Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include "cuda/kernels.h"

namespace pinion::cuda {

// The innermost dimension comes first, and has no stride. The others' are in bytes. A copy brings one `box`, in wgmma's
// 128-byte swizzle, with zeros for what lies outside the tensor.
template <int kRank>
CUtensorMap map_tensor(void* data, const uint64_t (&sizes)[kRank], const uint64_t (&strides)[kRank - 1],
                       const uint32_t (&box)[kRank], CUtensorMapL2promotion fetch) {
  static const auto encode = [] {
    void* function;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    check(function ? cudaSuccess : cudaErrorCallRequiresNewerDriver);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue);
  return map;
}

}  // namespace pinion::cuda
