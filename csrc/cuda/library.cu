// The CUDA side of the operators. There is no device code here, so only the host pass reads torch's headers.
#ifndef __CUDA_ARCH__

#include <torch/csrc/stable/accelerator.h>

#include "common/operators.h"
#include "cuda/kernels.h"

namespace pinion::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  STD_TORCH_CHECK(false, "a Pinion kernel failed: ", cudaGetErrorString(status),
                  ". `engine doctor` checks this GPU and driver against the installed wheel.");
}

class Device {
 public:
  explicit Device(const Tensor& first) : first_(first), guard_(first.get_device_index()) {
    void* stream;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream));
    queue_ = {first.get_device_index(), static_cast<cudaStream_t>(stream)};
  }

  void run(const AttentionArgs& a) const {
    if (!suits_tensor_cores(a)) return plain_attention(queue_, a);
    if (a.num_decodes > 0) decode(a);
    if (a.num_decodes == a.seqs) return;
    suits_hopper_prefill(queue_, a) ? hopper_prefill_attention(queue_, a) : prefill_attention(queue_, a);
  }
  void run(const RopeCacheArgs& a) const { rope_cache(queue_, a); }
  void run(const CopyArgs& a) const { copy_blocks(queue_, a); }
  void run(const NormArgs& a) const { norm(queue_, a); }
  void run(const ActivationArgs& a) const { gated_activation(queue_, a); }

 private:
  void decode(const AttentionArgs& a) const {
    const int splits = count_splits(queue_, a);
    if (splits == 1) return decode_attention(queue_, a, {1, nullptr});
    // Safe to free on return, because torch reuses memory only in stream order.
    const Tensor partials = allocate(first_, {partial_floats(a, splits)}, aoti_torch_dtype_float32());
    decode_attention(queue_, a, {splits, static_cast<float*>(partials.data_ptr())});
  }

  const Tensor& first_;
  torch::stable::accelerator::DeviceGuard guard_;
  Queue queue_;
};

STABLE_TORCH_LIBRARY_IMPL(pinion, CUDA, library) { register_operators<Device>(library); }

}  // namespace pinion::cuda

#endif
