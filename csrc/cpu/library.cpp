// The operator schemas, their CPU side, and the choice of instruction set.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cpu/isas.h"
#include "cpu/operators.h"

namespace pinion::cpu {

int thread_count() { return torch::stable::get_num_threads(); }

void run_tasks(int64_t count, int64_t cost, void (*task)(const void*, int64_t), const void* context) {
  constexpr int64_t kCostPerThread = 1 << 14;
  const int64_t threads = std::min({count, cost / kCostPerThread, int64_t{thread_count()}});
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  // Runs of tasks keep the counter's cache line quiet; many runs a thread keep the threads level.
  const int64_t run = std::max<int64_t>(1, count / (threads * 32));
  std::atomic<int64_t> next{0};
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t begin; (begin = next.fetch_add(run, std::memory_order_relaxed)) < count;) {
      for (int64_t i = begin; i < std::min(begin + run, count); ++i) task(context, i);
    }
  });
}

void* scratch(Scratch use, int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  static thread_local struct {
    std::unique_ptr<Line[]> lines;
    int64_t count = 0;
  } buffers[2];
  auto& buffer = buffers[static_cast<int>(use)];
  if (const int64_t count = bytes / sizeof(Line) + 1; count > buffer.count) {
    buffer.lines.reset(new Line[count]);
    buffer.count = count;
  }
  return buffer.lines.get();
}

static const std::vector<Isa> supported = detect_isas();
static std::atomic<const Isa*> selected{&supported.front()};

static std::string cpu_isa() { return selected.load()->name; }

static std::string supported_cpu_isas() {
  std::string names;
  for (const Isa& isa : supported) names += (names.empty() ? "" : " ") + std::string(isa.name);
  return names;
}

static void select_cpu_isa(std::string name) {
  const auto found = std::find_if(supported.begin(), supported.end(), [&](const Isa& isa) { return name == isa.name; });
  STD_TORCH_CHECK(found != supported.end(), "this CPU has no path named '", name, "'; it has: ", supported_cpu_isas());
  selected = &*found;
}

const Kernels& selected_kernels() { return *selected.load()->kernels; }

void linear(const LinearArgs& a) {
  const Isa& isa = *selected.load();
  if (a.rounds_inputs) return isa.integer_linear(a);
  if (a.dtype == DType::BFloat16 && a.matrix.coding != Coding::Plain && isa.bfloat_linear) return isa.bfloat_linear(a);
  isa.kernels->linear(a);
}

STABLE_TORCH_LIBRARY(pinion, library) {
  library.def(
      "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor query_start, "
      "Tensor seq_lens, int num_decodes, int max_query_len, float scale, int window, float soft_cap, "
      "Tensor? sinks, Tensor? prefixes, Tensor? coding, bool invariant, Tensor(a!) out) -> ()");
  library.def("rope(Tensor(a!) x, Tensor positions, Tensor cos_sin) -> ()");
  library.def(
      "write_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? coding) -> ()");
  library.def(
      "rope_write_kv(Tensor(a!) q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor(b!) k_cache, "
      "Tensor(c!) v_cache, Tensor slots, Tensor? coding, Tensor? q_norm, Tensor? k_norm, float eps, float offset) "
      "-> ()");
  library.def("copy_blocks(Tensor(a!) pool, Tensor pairs) -> ()");
  library.def(
      "rms_norm(Tensor x, Tensor? weight, float eps, float offset, Tensor(a!)? residual, Tensor? first) -> Tensor");
  library.def("layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor(a!)? residual) -> Tensor");
  library.def("gated_activation(Tensor x, int kind) -> Tensor");
  library.def("sample(Tensor logits, Tensor? settings) -> Tensor");
  library.def("penalise(Tensor(a!) logits, Tensor counts, Tensor penalties) -> ()");
  library.def("score(Tensor logits, Tensor tokens, Tensor(a!) logprobs, Tensor(b!) places) -> ()");
  library.def("packed_linear(Tensor x, Tensor panels, Tensor? bias, Tensor(a!) out) -> ()");
  library.def(
      "narrow_linear(Tensor x, Tensor words, int coding, Tensor? scales, Tensor? zeros, bool rounds_inputs, "
      "Tensor? bias, Tensor(a!) out) -> ()");
  library.def(
      "narrow_lookup(Tensor indices, Tensor words, int coding, Tensor? scales, Tensor? zeros, Tensor(a!) out) -> ()");
  library.def("gate_into(Tensor x, int kind, Tensor(a!) out) -> ()");
  library.def("activation(Tensor x, int kind) -> Tensor");
  library.def("shared_all_reduce(Tensor(a!) x, Tensor(b!) mailboxes, int rank) -> ()");
  library.def("shared_all_gather(Tensor x, Tensor(a!) mailboxes, int rank, Tensor(b!) out) -> ()");
  library.def("start_recording() -> ()");
  library.def("stop_recording() -> Tensor");
  library.def("replay(Tensor calls) -> ()");
  library.def("cpu_isa() -> str");
  library.def("supported_cpu_isas() -> str");
  library.def("select_cpu_isa(str name) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CPU, library) {
  register_operators<Device>(library);
  library.impl("packed_linear", TORCH_BOX(&packed_linear));
  library.impl("narrow_linear", TORCH_BOX(&narrow_linear));
  library.impl("narrow_lookup", TORCH_BOX(&narrow_lookup));
  library.impl("gate_into", TORCH_BOX(&gate_into));
  library.impl("activation", TORCH_BOX(&activation));
  library.impl("shared_all_reduce", TORCH_BOX(&shared_all_reduce));
  library.impl("shared_all_gather", TORCH_BOX(&shared_all_gather));
  library.impl("replay", TORCH_BOX(&replay));
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CompositeExplicitAutograd, library) {
  library.impl("start_recording", TORCH_BOX(&start_recording));
  library.impl("stop_recording", TORCH_BOX(&stop_recording));
  library.impl("cpu_isa", TORCH_BOX(&cpu_isa));
  library.impl("supported_cpu_isas", TORCH_BOX(&supported_cpu_isas));
  library.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
}

}  // namespace pinion::cpu
