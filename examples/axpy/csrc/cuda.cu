#include <torch/csrc/stable/accelerator.h>

#include "axpy.h"

constexpr int kThreads = 256;

template <class T>
__global__ void axpy_kernel(Wide<T> a, const T* x, const T* y, T* out, int64_t count) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) out[i] = a * Wide<T>(x[i]) + Wide<T>(y[i]);
}

static Tensor axpy_cuda(double a, Tensor x, Tensor y) {
  return run_axpy(a, x, y, [device = x.get_device_index()](auto a, auto* x, auto* y, auto* out, int64_t count) {
    const torch::stable::accelerator::DeviceGuard guard(device);
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    axpy_kernel<<<(count + kThreads - 1) / kThreads, kThreads, 0, cudaStream_t(stream)>>>(a, x, y, out, count);
    const cudaError_t status = cudaGetLastError();
    STD_TORCH_CHECK(status == cudaSuccess, "axpy: ", cudaGetErrorString(status));
  });
}

STABLE_TORCH_LIBRARY_IMPL(axpy, CUDA, library) { library.impl("axpy", TORCH_BOX(&axpy_cuda)); }
