// The front ends of the operators for experts. As in library.cu, there is no device code here.
#ifndef __CUDA_ARCH__

#include <torch/csrc/stable/accelerator.h>

#include "common/expert_operators.h"
#include "cuda/experts/kernels.h"

namespace pinion::cuda {
namespace {

class ExpertDevice {
 public:
  explicit ExpertDevice(const Tensor& first)
      : guard_(first.get_device_index()), queue_(current_queue(first.get_device_index())) {}

  void run(const RouteArgs& a) const { route(queue_, a); }
  void run(const GroupedArgs& a) const { grouped_linear(queue_, a); }
  void run(const ExpertSumArgs& a) const { sum_experts(queue_, a); }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  Queue queue_;
};

void run_grouped_linear(const Tensor& x, const OptionalTensor& sources, const Tensor& tiles, int64_t experts,
                        int64_t tile_rows, const Tensor& weight, int64_t activation, double limit, const Tensor& out) {
  const Checker check("grouped_linear", x);
  GroupedArgs a{grouping(check, x, sources, tiles, experts, out)};
  check.require(tile_rows > 0 && tile_rows <= kTallTile, "a tile may have from 1 to ", kTallTile, " rows, not ",
                tile_rows);
  check.require(activation >= -1 && activation <= static_cast<int>(Activation::GeluTanh),
                "there is no activation number ", activation);
  a.gated = activation >= 0, a.activation = static_cast<Activation>(activation), a.limit = limit;
  a.inputs = x.size(1), a.outputs = out.size(1), a.tile_rows = tile_rows, a.grouping.height = a.outputs << a.gated;
  a.weight = check.data("weight", weight, {experts * a.grouping.height, a.inputs}, x.scalar_type(), 0);
  if (out.numel() > 0 && a.grouping.tile_count > 0) ExpertDevice(x).run(a);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def(
      "grouped_linear(Tensor x, Tensor? sources, Tensor tiles, int experts, int tile_rows, Tensor weight, "
      "int activation, float limit, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CUDA, library) {
  library.impl("route", TORCH_BOX(&pinion::route<ExpertDevice>));
  library.impl("sum_experts", TORCH_BOX(&pinion::sum_experts<ExpertDevice>));
  library.impl("grouped_linear", TORCH_BOX(&run_grouped_linear));
}

}  // namespace pinion::cuda

#endif
