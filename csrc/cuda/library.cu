// The CUDA side of the operators. There is no device code here, so only the host pass reads torch's headers.
#ifndef __CUDA_ARCH__

#include <torch/csrc/stable/accelerator.h>

#include <atomic>
#include <vector>

#include "common/operators.h"
#include "cuda/columns.h"

namespace pinion::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  STD_TORCH_CHECK(false, "a Pinion kernel failed: ", cudaGetErrorString(status),
                  ". `engine doctor` checks this GPU and driver against the installed wheel.");
}

// Set by engine/native/loader.py, so that the doctor and the kernels follow one rule.
static std::atomic<bool> dependent_launch{false};
static void allow_dependent_launch(bool allowed) { dependent_launch = allowed; }

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) { library.def("allow_dependent_launch(bool allowed) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(pinion, CompositeExplicitAutograd, library) {
  library.impl("allow_dependent_launch", TORCH_BOX(&allow_dependent_launch));
}

Queue current_queue(int device) {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return {device, static_cast<cudaStream_t>(stream), dependent_launch};
}

class Device final : Scratch {
 public:
  explicit Device(const Tensor& first)
      : first_(first), guard_(first.get_device_index()), queue_(current_queue(first.get_device_index())) {}

  void run(const AttentionArgs& a) { attention(queue_, a, *this); }
  void run(const RopeCacheArgs& a) const { rope_cache(queue_, a); }
  void run(const CopyArgs& a) const { copy_blocks(queue_, a); }
  void run(const NormArgs& a) const { norm(queue_, a); }
  void run(const ActivationArgs& a) const { gated_activation(queue_, a); }
  void run(const ProductArgs& a) const { skinny_linear(queue_, a); }
  void run_ordered(const ProductArgs& a) { ordered_linear(queue_, a, *this); }
  void run(const PickArgs& a) const { pick_columns(queue_, a); }
  void run(const HeadGateArgs& a) const { gate_heads(queue_, a); }
  void run(const SampleArgs& a) const { sample(queue_, a); }
  void run(const PenaltyArgs& a) const { penalise(queue_, a); }
  void run(const ScoreArgs& a) const { score(queue_, a); }
  void run(const LowRankArgs& a) { low_rank(queue_, a, *this); }

 private:
  // Safe to free once the kernels are queued, because torch reuses memory only in stream order.
  float* floats(int64_t count) override {
    return static_cast<float*>(scratch_.emplace_back(allocate(first_, {count}, aoti_torch_dtype_float32())).data_ptr());
  }

  const Tensor& first_;
  torch::stable::accelerator::DeviceGuard guard_;
  Queue queue_;
  std::vector<Tensor> scratch_;
};

static ProductArgs product_args(const Checker& check, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                int64_t activation) {
  ProductArgs a{};
  a.dtype = check.dtype();
  a.x = check.rows("x", x, {kAny, kAny});
  a.weight = check.rows("weight", weight, {kAny, x.size(1)});
  a.bias = check.optional_vector("bias", bias, weight.size(0));
  check.require(activation >= -1 && activation <= static_cast<int>(Activation::GeluTanh),
                "there is no activation number ", activation);
  a.gated = activation >= 0, a.activation = static_cast<Activation>(activation);
  check.require(!a.gated || weight.size(0) % 2 == 0, "a gated weight must have an even number of rows");
  a.rows = x.size(0), a.inputs = x.size(1), a.outputs = weight.size(0) / (a.gated ? 2 : 1);
  return a;
}

static Tensor run_skinny_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t activation) {
  const Checker check("skinny_linear", x);
  ProductArgs a = product_args(check, x, weight, bias, activation);
  check.require(a.dtype != DType::Float32, "the dtype must be float16 or bfloat16");
  check.require(a.rows <= kMaxSkinnyRows, "x may have at most ", kMaxSkinnyRows, " rows, not ", a.rows);
  const auto aligned = [](const Rows& rows) {
    return (reinterpret_cast<uintptr_t>(rows.data) | 2 * rows.stride) % 16 == 0;
  };
  check.require(a.inputs % 8 == 0, "the inputs must be a multiple of 8, not ", a.inputs);
  check.require(aligned(a.x) && aligned(a.weight), "the rows of x and weight must begin on 16-byte boundaries");
  Tensor out = allocate(x, {a.rows, a.outputs});
  a.out = out.data_ptr();
  if (out.numel() > 0) Device(x).run(a);
  return out;
}

static Tensor run_ordered_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                 int64_t activation) {
  const Checker check("ordered_linear", x);
  ProductArgs a = product_args(check, x, weight, bias, activation);
  check.require(weight.is_contiguous(), "weight must be dense; call .contiguous()");
  check.require(!a.gated || !a.bias, "a gated product takes no bias");
  Tensor out = allocate(x, {a.rows, a.outputs});
  a.out = out.data_ptr();
  if (out.numel() > 0) Device(x).run_ordered(a);
  return out;
}

static Tensor run_pick_columns(const Tensor& x, const Tensor& columns) {
  const Checker check("pick_columns", x);
  PickArgs a{check.dtype()};
  a.x = check.rows("x", x, {kAny, kAny});
  a.columns = check.indices("columns", columns, {kAny});
  a.rows = x.size(0), a.width = columns.size(0);
  Tensor out = allocate(x, {a.rows, a.width});
  a.out = {out.data_ptr(), a.width};
  if (out.numel() > 0) Device(x).run(a);
  return out;
}

static void run_gate_heads(const Tensor& x, const Tensor& gates) {
  const Checker check("gate_heads", x);
  HeadGateArgs a{check.dtype()};
  a.x = check.rows("x", x, {kAny, kAny, kAny});
  a.rows = x.size(0), a.heads = x.size(1), a.size = x.size(2);
  a.gates = check.rows("gates", gates, {a.rows, a.heads, 2 * a.size});
  if (x.numel() > 0) Device(x).run(a);
}

// The operators that the CPU does not have.
STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def("skinny_linear(Tensor x, Tensor weight, Tensor? bias, int activation) -> Tensor");
  library.def("ordered_linear(Tensor x, Tensor weight, Tensor? bias, int activation) -> Tensor");
  library.def("pick_columns(Tensor x, Tensor columns) -> Tensor");
  library.def("gate_heads(Tensor(a!) x, Tensor gates) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CUDA, library) {
  register_operators<Device>(library);
  library.impl("skinny_linear", TORCH_BOX(&run_skinny_linear));
  library.impl("ordered_linear", TORCH_BOX(&run_ordered_linear));
  library.impl("pick_columns", TORCH_BOX(&run_pick_columns));
  library.impl("gate_heads", TORCH_BOX(&run_gate_heads));
}

}  // namespace pinion::cuda

#endif
