// The front ends of the kernels in this folder. As in library.cu, there is no device code here.
#ifndef __CUDA_ARCH__

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "common/checks.h"
#include "cuda/sparse/kernels.h"

namespace pinion::cuda {
namespace {

// These kernels move 16 bytes of a 16-bit type at a time.
class WideChecker : public Checker {
 public:
  WideChecker(const char* op, const Tensor& first) : Checker(op, first), first_(first) {
    require(dtype() != DType::Float32, "the dtype must be float16 or bfloat16");
  }

  Rows aligned_rows(const char* name, const Tensor& tensor, Shape shape) const {
    const Rows found = rows(name, tensor, shape);
    require_aligned(name, found.data, found.stride);
    return found;
  }

  Rows heads(const char* name, const Tensor& tensor, int most_heads, int largest_size) const {
    const Rows found = aligned_rows(name, tensor, {kAny, kAny, kAny});
    require(tensor.size(1) > 0 && tensor.size(1) <= most_heads, "there must be from 1 to ", most_heads, " heads");
    require(tensor.size(2) > 0 && tensor.size(2) % kSizeStep == 0 && tensor.size(2) <= largest_size,
            "the head size must be a multiple of ", kSizeStep, " up to ", largest_size, ", not ", tensor.size(2));
    return found;
  }

  Entries entries(const char* name, const Tensor& tensor, int size) const {
    const void* pointer = data(name, tensor, {kAny, kAny, size}, first_.scalar_type(), 2);
    const int64_t count = tensor.size(1);
    require(tensor.numel() > 0 && (count & (count - 1)) == 0, name, " must have blocks of a power of two of entries");
    require_aligned(name, pointer, tensor.stride(0) | tensor.stride(1));
    return {static_cast<const uint16_t*>(pointer), tensor.stride(0), tensor.stride(1), __builtin_ctzll(count)};
  }

  template <class Args>
  void run(void (*kernel)(const Queue&, const Args&), const Args& a) const {
    const torch::stable::accelerator::DeviceGuard guard(first_.get_device_index());
    if (a.rows > 0) kernel(current_queue(first_.get_device_index()), a);
  }

 private:
  void require_aligned(const char* name, const void* pointer, int64_t stride) const {
    require((reinterpret_cast<uintptr_t>(pointer) | 2 * stride) % 16 == 0, "the rows of ", name,
            " must begin on 16-byte boundaries");
  }

  const Tensor& first_;
};

void run_rotate_and_round(const Tensor& x, const Tensor& turns, bool undo, int64_t rounding) {
  const WideChecker check("rotate_and_round", x);
  RotationArgs a{check.dtype(), check.heads("x", x, kMaxHeads, kMaxHeadSize)};
  a.rows = x.size(0), a.heads = x.size(1), a.size = x.size(2);
  a.turns = check.floats("turns", turns, {a.rows, kAny, 2});
  a.pairs = turns.size(1), a.undo = undo, a.rounding = static_cast<Rounding>(rounding);
  check.require(reinterpret_cast<uintptr_t>(a.turns) % 8 == 0, "turns must begin on an 8-byte boundary");
  check.require(a.pairs > 0 && a.pairs <= a.size / 2, "from 1 to ", a.size / 2, " pairs can turn, not ", a.pairs);
  check.require(rounding >= 0 && rounding <= static_cast<int>(Rounding::Nvfp4), "there is no rounding ", rounding);
  check.run(rotate_and_round, a);
}

void run_sparse_attention(const Tensor& queries, const Tensor& sinks, const Tensor& near, const Tensor& near_slots,
                          const Tensor& far, const Tensor& far_slots) {
  const WideChecker check("sparse_attention", queries);
  SparseAttentionArgs a{check.dtype(), check.heads("queries", queries, kMaxHeads, kMaxHeadSize)};
  a.rows = queries.size(0), a.heads = queries.size(1), a.size = queries.size(2), a.scale = 1 / std::sqrt(a.size);
  a.sinks = check.floats("sinks", sinks, {a.heads});
  a.near = {check.entries("near", near, a.size), check.indices("near_slots", near_slots, {a.rows, kAny})};
  a.far = {check.entries("far", far, a.size), check.indices("far_slots", far_slots, {a.rows, kAny})};
  a.near.count = near_slots.size(1), a.far.count = far_slots.size(1);
  check.require(a.near.count > 0, "near_slots has no columns");
  check.run(sparse_attention, a);
}

void run_index_scores(const Tensor& queries, const Tensor& weights, const Tensor& keys, const Tensor& table,
                      const Tensor& sequences, const Tensor& visible, const std::optional<Tensor>& candidates,
                      int64_t block, const Tensor& out) {
  const WideChecker check("index_scores", queries);
  IndexArgs a{check.dtype()};
  a.queries = check.heads("queries", queries, kMaxIndexHeads, kMaxIndexSize);
  a.rows = queries.size(0), a.heads = queries.size(1), a.size = queries.size(2);
  a.weights = check.rows("weights", weights, {a.rows, a.heads});
  a.keys = check.entries("keys", keys, a.size);
  a.table = check.indices("table", table, {kAny, kAny}, 1), a.table_stride = table.stride(0);
  a.sequence_stride = sequences.numel() != 1;
  a.sequences = check.indices("sequences", sequences, {a.sequence_stride ? a.rows : 1});
  a.visible = check.indices("visible", visible, {a.rows});
  a.out = check.floats("out", out, {a.rows, kAny}), a.columns = out.size(1);
  if (candidates) {
    a.candidates = check.indices("candidates", *candidates, {a.rows, kAny}), a.candidate_count = candidates->size(1);
    check.require(block > 0 && block <= INT_MAX / 2 && a.columns <= a.candidate_count * block,
                  "the candidates, in blocks of ", block, ", do not cover ", a.columns, " columns");
    a.block = block;
  }
  if (a.columns > 0) check.run(index_scores, a);
}

void run_mix_streams(const Tensor& streams, const Tensor& result, const Tensor& products, const Tensor& bias,
                     double norm_eps, double eps, int64_t iterations, const Tensor& out, const Tensor& shares) {
  const WideChecker check("mix_streams", streams);
  MixArgs a{check.dtype(), check.aligned_rows("streams", streams, {kAny, kStreams, kAny})};
  a.rows = streams.size(0), a.size = streams.size(2);
  check.require(a.size > 0 && a.size % 8 == 0, "the size must be a multiple of 8, not ", a.size);
  check.require(iterations > 0 && iterations <= INT_MAX / 2, "there cannot be ", iterations, " iterations");
  a.result = check.aligned_rows("result", result, {a.rows, a.size});
  a.out = check.aligned_rows("out", out, {a.rows, a.size});
  a.shares = check.floats("shares", shares, {a.rows, kStreams});
  a.products = check.floats("products", products, {a.rows, kAny, kMixingLogits}), a.terms = products.size(1);
  a.bias = check.floats("bias", bias, {kMixingLogits});
  a.norm_eps = norm_eps, a.eps = eps, a.iterations = iterations;
  check.run(mix_streams, a);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def("rotate_and_round(Tensor(a!) x, Tensor turns, bool undo, int rounding) -> ()");
  library.def(
      "sparse_attention(Tensor(a!) queries, Tensor sinks, Tensor near, Tensor near_slots, Tensor far, "
      "Tensor far_slots) -> ()");
  library.def(
      "index_scores(Tensor queries, Tensor weights, Tensor keys, Tensor table, Tensor sequences, Tensor visible, "
      "Tensor? candidates, int block, Tensor(a!) out) -> ()");
  library.def(
      "mix_streams(Tensor(a!) streams, Tensor result, Tensor products, Tensor bias, float norm_eps, float eps, "
      "int iterations, Tensor(b!) out, Tensor(c!) shares) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CUDA, library) {
  library.impl("rotate_and_round", TORCH_BOX(&run_rotate_and_round));
  library.impl("sparse_attention", TORCH_BOX(&run_sparse_attention));
  library.impl("index_scores", TORCH_BOX(&run_index_scores));
  library.impl("mix_streams", TORCH_BOX(&run_mix_streams));
}

}  // namespace pinion::cuda

#endif
