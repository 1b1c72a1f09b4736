#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"

namespace pinion::cuda {

// Packs that a thread keeps in registers. Rows too long for that are read again for each pass.
constexpr int kHeld = 2;

// Sums over the blockDim.x threads of a row, a power of two. Rows wider than a warp have a block each.
__device__ inline float sum_over_row(float value, float* warp_sums) {
  for (int step = min(blockDim.x, 32u) / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  if (blockDim.x <= 32) return value;
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  const int warps = blockDim.x / 32;
  value = warp_sums[threadIdx.x & (warps - 1)];
  for (int step = warps / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

enum class NormKind { Rms, TwoRms, Layer };

template <class P, NormKind kKind>
__global__ void __launch_bounds__(1024) norm_kernel(const NormArgs a) {
  constexpr bool kLayerNorm = kKind == NormKind::Layer;
  __shared__ float warp_sums[2][32];
  // In a decode step, the weight alone would come from memory.
  if (sizeof(P) == 16 && a.weight && blockIdx.x + threadIdx.x + threadIdx.y == 0) {
    prefetch(a.weight, a.size / P::kSize * 16);
    if (kKind == NormKind::TwoRms) prefetch(a.first, a.size / P::kSize * 16);
  }
  join_queue();
  const int index = blockIdx.x * blockDim.y + threadIdx.y, token = index / a.heads;
  const int packs = token < a.tokens ? a.size / P::kSize : 0;  // Spare threads stay for the shuffles.
  const P* x = packed_row<P>(a.x, token) + index % a.heads * packs;
  P* residual = a.residual.data ? packed_row<P>(a.residual, token) + index % a.heads * packs : nullptr;
  const P *weight = static_cast<const P*>(a.weight), *bias = static_cast<const P*>(a.bias);

  struct Item {
    P value, weight, bias, first;
  };
  const auto fetch = [&](const P* from, int column) {
    Item item{from[column]};
    if (weight) item.weight = weight[column];
    if (kLayerNorm && bias) item.bias = bias[column];
    if (kKind == NormKind::TwoRms) item.first = static_cast<const P*>(a.first)[column];
    return item;
  };

  // All loads come before the first store, which the compiler must assume to alias them.
  Item held[kHeld];
  P earlier[kHeld];
#pragma unroll
  for (int k = 0, column = threadIdx.x; k < kHeld; ++k, column += blockDim.x) {
    if (column < packs) held[k] = fetch(x, column);
    if (column < packs && residual) earlier[k] = residual[column];
  }
  const int rest = threadIdx.x + kHeld * blockDim.x;
  const auto each_item = [&](const auto& body) {
#pragma unroll
    for (int k = 0, column = threadIdx.x; k < kHeld; ++k, column += blockDim.x) {
      if (column < packs) body(held[k], column);
    }
#pragma unroll 1
    for (int column = rest; column < packs; column += blockDim.x) body(fetch(x, column), column);
  };
  const auto find_scale = [&](float mean, float* sums) {
    float squares = 0;
    each_item([&](const Item& item, int) {
      for (int i = 0; i < P::kSize; ++i) squares += (item.value[i] - mean) * (item.value[i] - mean);
    });
    return rsqrtf(sum_over_row(squares, sums) / a.size + a.eps);
  };

  if (residual) {
    const float scale = kKind == NormKind::TwoRms ? find_scale(0, warp_sums[0]) : 1;
    const auto add = [&](const Item& item, const P before) {
      const auto normed = [&](int i) { return item.value[i] * scale * (item.first[i] + a.offset); };
      const P value = kKind == NormKind::TwoRms ? P::of(normed) : item.value;
      return P::of([&](int i) { return __fadd_rn(value[i], before[i]); });  // Never fused with the product.
    };
#pragma unroll
    for (int k = 0, column = threadIdx.x; k < kHeld; ++k, column += blockDim.x) {
      if (column < packs) residual[column] = held[k].value = add(held[k], earlier[k]);
    }
#pragma unroll 1
    for (int column = rest; column < packs; column += blockDim.x) {
      residual[column] = add(fetch(x, column), residual[column]);
    }
    x = residual;
  }
  float mean = 0;
  if (kLayerNorm) {
    each_item([&](const Item& item, int) {
      for (int i = 0; i < P::kSize; ++i) mean += item.value[i];
    });
    mean = sum_over_row(mean, warp_sums[0]) / a.size;
  }
  const float scale = find_scale(mean, warp_sums[1]);
  each_item([&](const Item& item, int column) {
    static_cast<P*>(a.out)[int64_t{index} * packs + column] = P::of([&](int i) {
      const float y = (item.value[i] - mean) * scale * (weight ? item.weight[i] + a.offset : 1);
      return kLayerNorm && bias ? y + item.bias[i] : y;
    });
  });
}

void norm(const Queue& queue, const NormArgs& a) {
  with_pack(a.dtype, Alignment(a.dtype).holds(a.x, a.residual, a.weight, a.bias, a.first, a.size), [&](auto pack) {
    using P = decltype(pack);
    int threads = 1;
    while (threads < 1024 && threads * kHeld * P::kSize < a.size) threads *= 2;
    const dim3 block(threads, threads > 32 ? 1 : 128 / threads), grid(divide_up(a.tokens * a.heads, block.y));
    if (a.subtract_mean) return launch<norm_kernel<P, NormKind::Layer>>(queue, grid, block, a);
    a.first ? launch<norm_kernel<P, NormKind::TwoRms>>(queue, grid, block, a)
            : launch<norm_kernel<P, NormKind::Rms>>(queue, grid, block, a);
  });
}

}  // namespace pinion::cuda
