// The front ends of the kernels in this folder. As in library.cu, there is no device code here.
#ifndef __CUDA_ARCH__

#include <torch/csrc/stable/accelerator.h>

#include "common/recurrent_operators.h"
#include "cuda/recurrent/kernels.h"

namespace pinion::cuda {
namespace {

class RecurrentDevice final : Scratch {
 public:
  explicit RecurrentDevice(const Tensor& first) : first_(first), index_(first.get_device_index()), guard_(index_) {}

  void run(const ConvolutionArgs& a) const { causal_convolution(current_queue(index_), a); }
  void run(const DeltaRuleArgs& a) { delta_rule(current_queue(index_), a, *this); }

 private:
  float* floats(int64_t count) override {
    return static_cast<float*>(scratch_.emplace(allocate(first_, {count}, aoti_torch_dtype_float32())).data_ptr());
  }

  const Tensor& first_;
  int32_t index_;
  torch::stable::accelerator::DeviceGuard guard_;
  OptionalTensor scratch_;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(pinion, CUDA, library) {
  library.impl("causal_convolution", TORCH_BOX(&pinion::causal_convolution<RecurrentDevice>));
  library.impl("delta_rule", TORCH_BOX(&pinion::delta_rule<RecurrentDevice>));
}

}  // namespace pinion::cuda

#endif
