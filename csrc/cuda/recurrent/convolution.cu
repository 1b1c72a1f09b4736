// The short convolution before Gated DeltaNet.
#include "cuda/recurrent/common.cuh"

namespace pinion::cuda {

constexpr int kConvolutionThreads = 64, kConvolvedRows = 16, kMostRowBlocks = 128;

// A thread takes a pack of channels, and every `gridDim.z`th run of rows. Only the first run reads the state, so the
// thread that has it can then write the state in place.
template <class P>
__global__ void __launch_bounds__(kConvolutionThreads) convolution_kernel(const ConvolutionArgs a) {
  using Wide = Pack<float, P::kSize>;
  constexpr int kPast = kTaps - 1;
  static_assert(kConvolvedRows >= kPast);
  const StateMoves& m = a.moves;
  const int pack = blockIdx.x * kConvolutionThreads + threadIdx.x, packs = a.channels / P::kSize, sequence = blockIdx.y;
  const auto weight = [&](int tap) { return reinterpret_cast<const Wide*>(a.weight) + tap * packs + pack; };
  const auto past = [&](int64_t slot, int tap) {
    return reinterpret_cast<Wide*>(m.states) + (slot * kPast + tap) * packs + pack;
  };
  admit_next_kernel();
  if (pack < packs && sequence + blockIdx.z == 0) {
    for (int tap = 0; tap < kTaps; ++tap) prefetch_line(weight(tap));
    for (int tap = 0; tap < kPast; ++tap) prefetch_line(past(guess_source(m, 0), tap));
  }
  await_previous_kernel();
  const int source = m.sources[sequence], target = m.targets[sequence];
  const int begin = m.query_start[sequence], count = m.query_start[sequence + 1] - begin;
  if (target < 0 || pack >= packs) return;
  const auto widened = [](const P& x) { return Wide::of([&](int i) { return x[i]; }); };
  const auto input = [&](int token) {
    if (token >= 0) return widened(packed_row<P>(a.x, begin + token)[pack]);
    return source < 0 ? Wide{} : *past(source, kPast + token);
  };

  Wide last[kPast];
#pragma unroll
  for (int tap = 0; tap < kPast && blockIdx.z == 0; ++tap) last[tap] = input(count - kPast + tap);
#pragma unroll 1
  for (int first = blockIdx.z * kConvolvedRows; first < count; first += gridDim.z * kConvolvedRows) {
    Wide window[kTaps], weights[kTaps];
    P inputs[kConvolvedRows];
#pragma unroll
    for (int i = 0; i < kConvolvedRows; ++i) {
      if (first + i < count) inputs[i] = packed_row<P>(a.x, begin + first + i)[pack];
    }
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = *weight(tap);
#pragma unroll
    for (int tap = 0; tap < kPast; ++tap) window[tap] = input(first - kPast + tap);
#pragma unroll
    for (int i = 0; i < kConvolvedRows; ++i) {
      if (first + i >= count) break;
      window[(i + kPast) % kTaps] = widened(inputs[i]);
      packed_row<P>(a.out, begin + first + i)[pack] = P::of([&](int channel) {
        float total = 0;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap)
          total = fmaf(window[(i + tap) % kTaps][channel], weights[tap][channel], total);
        return total * sigmoid(total);
      });
    }
  }
#pragma unroll
  for (int tap = 0; tap < kPast && blockIdx.z == 0; ++tap) *past(target, tap) = last[tap];
}

void causal_convolution(const Queue& queue, const ConvolutionArgs& a) {
  const auto start = [&](auto pack) {
    using P = decltype(pack);
    // With many sequences, most are decodes, whose spare blocks would cost more than a prompt gains.
    const int runs = min(divide_up(a.moves.max_query_len, kConvolvedRows), max(16, kMostRowBlocks / a.moves.sequences));
    const dim3 grid(divide_up(a.channels / P::kSize, kConvolutionThreads), a.moves.sequences, runs);
    launch<convolution_kernel<P>>(queue, grid, kConvolutionThreads, a);
  };
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const bool aligned = Alignment(a.dtype).holds(a.x, a.out, a.weight, a.moves.states, a.channels);
    aligned ? start(Pack<T, 4>{}) : start(Pack<T, 1>{});
  });
}

}  // namespace pinion::cuda
