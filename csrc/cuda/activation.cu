#include "cuda/activation.cuh"

namespace pinion::cuda {

template <class P, Activation kKind>
__global__ void gated_activation_kernel(const ActivationArgs a) {
  join_queue();
  const int packs = a.size / P::kSize, blocks_a_row = divide_up(packs, blockDim.x);
  const int token = blockIdx.x / blocks_a_row, column = blockIdx.x % blocks_a_row * blockDim.x + threadIdx.x;
  if (column >= packs) return;
  const P* x = packed_row<P>(a.x, token);
  const P gates = x[column], values = x[packs + column];
  static_cast<P*>(a.out)[int64_t{token} * packs + column] =
      P::of([&](int i) { return activate(kKind, gates[i]) * values[i]; });
}

void gated_activation(const Queue& queue, const ActivationArgs& a) {
  with_pack(a.dtype, Alignment(a.dtype).holds(a.x, a.size), [&](auto pack) {
    using P = decltype(pack);
    constexpr int kThreads = 256;
    const dim3 grid(a.tokens * divide_up(a.size / P::kSize, kThreads));
    switch (a.kind) {
      case Activation::Silu: return launch<gated_activation_kernel<P, Activation::Silu>>(queue, grid, kThreads, a);
      case Activation::Gelu: return launch<gated_activation_kernel<P, Activation::Gelu>>(queue, grid, kThreads, a);
      default: return launch<gated_activation_kernel<P, Activation::GeluTanh>>(queue, grid, kThreads, a);
    }
  });
}

}  // namespace pinion::cuda
