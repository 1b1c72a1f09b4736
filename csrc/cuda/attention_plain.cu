// Attention without tensor cores, for float32 and for tensors off the 16-byte grid.
//
// A block takes one head of one query. Its warps take keys in turn, with the head dimension across their lanes.
#include <cfloat>

#include "cuda/attention/rows.cuh"
#include "cuda/fp8.cuh"

namespace pinion::cuda {

constexpr int kPlainWarps = 8;

// A head, across a warp's lanes.
template <class T, int kEach>
__device__ void load_head(const T* from, int size, float (&to)[kEach]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kEach; ++i) to[i] = lane + 32 * i < size ? widen(from[lane + 32 * i]) : 0;
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kPlainWarps * 32) plain_attention_kernel(const AttentionArgs a) {
  constexpr int kEach = kHeadSize / 32;
  __shared__ float warp_sums[kPlainWarps][kHeadSize], peaks[kPlainWarps], totals[kPlainWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = a.heads / a.kv_heads;
  const int token = blockIdx.x / a.heads, head = blockIdx.x % a.heads;
  join_queue();
  const int seq = find_sequence(0, a.seqs, token, [&](int s) { return a.query_start[s]; });
  const int first_token = a.query_start[seq];
  const RowTile tile(a, seq, head / group, first_token, a.query_start[seq + 1] - first_token,
                     (token - first_token) * group + head % group, 1);
  if (tile.rows <= 0) return;

  float q[kEach], k[kEach], v[kEach], sums[kEach] = {}, peak = -FLT_MAX, total = 0;
  load_head(tile.vector<T>(a.q, 0, a.head_size), a.head_size, q);
  if (a.cache.coding) {
    load_head(coding<T>(a, kKeyScales, tile.kv_head), a.head_size, k);
#pragma unroll
    for (int i = 0; i < kEach; ++i) q[i] *= k[i];
  }
#pragma unroll 1
  for (int key = tile.first_key + warp; key < tile.end_key; key += kPlainWarps) {
    const int block = tile.block_of(key, a.cache);
    const int offset = ((key & ((1 << a.cache.block_shift) - 1)) * a.kv_heads + tile.kv_head) * a.head_size;
    if (a.cache.coding) {
      load_head(row<Fp8>(a.cache.keys, block) + offset, a.head_size, k);
      load_head(row<Fp8>(a.cache.values, block) + offset, a.head_size, v);
    } else {
      load_head(row<T>(a.cache.keys, block) + offset, a.head_size, k);
      load_head(row<T>(a.cache.values, block) + offset, a.head_size, v);
    }
    float score = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) score += q[i] * k[i];
    for (int step = 16; step > 0; step /= 2) score += __shfl_xor_sync(kWholeWarp, score, step);
    score *= a.scale;
    if (a.soft_cap > 0) score = a.soft_cap * tanhf(score / a.soft_cap);
    const float new_peak = fmaxf(peak, score), decay = expf(peak - new_peak), weight = expf(score - new_peak);
    peak = new_peak, total = total * decay + weight;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[i] = sums[i] * decay + weight * v[i];
  }

#pragma unroll
  for (int i = 0; i < kEach; ++i) warp_sums[warp][lane + 32 * i] = sums[i];
  if (lane == 0) peaks[warp] = peak, totals[warp] = total;
  __syncthreads();
  for (const float other : peaks) peak = fmaxf(peak, other);
#pragma unroll 1
  for (int column = threadIdx.x; column < a.head_size; column += blockDim.x) {
    float numerator = 0, denominator = a.sinks ? expf(a.sinks[head] - peak) : 0;
    for (int w = 0; w < kPlainWarps; ++w) {
      const float weight = expf(peaks[w] - peak);
      numerator += weight * warp_sums[w][column], denominator += weight * totals[w];
    }
    if (a.cache.coding) numerator *= widen(coding<T>(a, kValueScales, tile.kv_head)[column]);
    tile.vector<T>(a.out, 0, a.head_size)[column] = narrow<T>(denominator == 0 ? 0 : numerator / denominator);
  }
}

void plain_attention(const Queue& queue, const AttentionArgs& a) {
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const dim3 grid(a.tokens * a.heads), block(kPlainWarps * 32);
    a.head_size <= 128 ? launch<plain_attention_kernel<T, 128>>(queue, grid, block, a)
                       : launch<plain_attention_kernel<T, kMaxHeadSize>>(queue, grid, block, a);
  });
}

}  // namespace pinion::cuda
