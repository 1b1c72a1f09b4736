// Runs checked calls, and records them so that they can run again without Python, the dispatcher or the shape checks.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <cstring>
#include <optional>
#include <variant>
#include <vector>

#include "common/checks.h"
#include "cpu/experts.h"
#include "cpu/runtime.h"

namespace pinion::cpu {

using Call = std::variant<AttentionArgs, RopeCacheArgs, CopyArgs, NormArgs, ActivationArgs, LinearArgs, LookupArgs, CollectiveArgs,
                          SampleArgs, PenaltyArgs, ScoreArgs, LowRankArgs, RouteArgs, GroupedArgs, ExpertSumArgs,
                          ConvolutionArgs, DeltaRuleArgs>;
static_assert(std::is_trivially_copyable_v<Call>, "recordings are kept as bytes");

inline void execute(const AttentionArgs& a) { check_indices(a), selected_kernels().attention(a); }
inline void execute(const RopeCacheArgs& a) { check_indices(a), selected_kernels().rope_cache(a); }
inline void execute(const CopyArgs& a) { check_indices(a), copy_blocks(a); }
inline void execute(const NormArgs& a) { selected_kernels().norm(a); }
inline void execute(const ActivationArgs& a) { selected_kernels().activation(a); }
inline void execute(const LinearArgs& a) { linear(a); }
inline void execute(const LookupArgs& a) { check_indices(a), selected_kernels().lookup(a); }
inline void execute(const CollectiveArgs& a) { collective(a, selected_kernels()); }
inline void execute(const SampleArgs& a) { selected_kernels().sample(a); }
inline void execute(const PenaltyArgs& a) { check_indices(a), selected_kernels().penalise(a); }
inline void execute(const ScoreArgs& a) { selected_kernels().score(a); }
inline void execute(const LowRankArgs& a) { selected_kernels().low_rank(a); }
inline void execute(const ConvolutionArgs& a) { check_indices(a.moves), selected_kernels().convolution(a); }
inline void execute(const DeltaRuleArgs& a) { check_indices(a.moves), selected_kernels().delta_rule(a); }

inline thread_local std::optional<std::vector<Call>> recording;

struct Device {
  explicit Device(const Tensor&) {}

  template <class Args>
  void run(const Args& a) const {
    execute(a);
    if (recording) recording->push_back(a);
  }
};

inline void start_recording() { recording.emplace(); }

inline Tensor stop_recording() {
  STD_TORCH_CHECK(recording, "stop_recording: this thread is not recording");
  const std::vector<Call> calls = std::move(*recording);
  recording.reset();
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  Tensor bytes = torch::stable::empty({int64_t(calls.size()), sizeof(Call)}, ScalarType::Byte, std::nullopt, cpu);
  if (!calls.empty()) std::memcpy(bytes.data_ptr(), calls.data(), calls.size() * sizeof(Call));
  return bytes;
}

inline void replay(const Tensor& bytes) {
  STD_TORCH_CHECK(bytes.scalar_type() == ScalarType::Byte && bytes.dim() == 2 && bytes.size(1) == sizeof(Call) &&
                      bytes.is_contiguous(),
                  "replay: calls must be a result of stop_recording");
  const auto* calls = static_cast<const Call*>(bytes.data_ptr());
  for (int64_t i = 0, count = bytes.size(0); i < count; ++i) std::visit([](const auto& a) { execute(a); }, calls[i]);
}

}  // namespace pinion::cpu
