// Copies the prefills' part of an FP8 cache into a 16-bit one, for the kernel whose loads cannot widen.
#include "cuda/attention/rows.cuh"
#include "cuda/fp8.cuh"

namespace pinion::cuda {

constexpr int kWidenThreads = 256;
// Always this much, so that the step with which the engine measures its memory takes it too.
constexpr int64_t kWidenedBytes = 512 << 20;

// The most blocks that a prefill can see.
static int blocks_in_sight(const AttentionArgs& a) {
  return llmin(a.max_blocks, ((int64_t{a.window} + a.max_query_len) >> a.cache.block_shift) + 2);
}

__host__ __device__ inline int block_elements(const AttentionArgs& a) {
  return a.kv_heads * a.head_size << a.cache.block_shift;
}

// A block takes a cache block's keys, or its values.
template <class T>
__global__ void __launch_bounds__(kWidenThreads)
    widen_cache_kernel(const AttentionArgs a, const Cache wide, int32_t* table, int each) {
  const int seq = a.num_decodes + blockIdx.x / each, is_value = blockIdx.y, width = a.kv_heads * a.head_size;
  join_queue();
  const int length = a.seq_lens[seq], queries = a.query_start[seq + 1] - a.query_start[seq];
  const int index = (max(0, length - queries - a.window + 1) >> a.cache.block_shift) + blockIdx.x % each;
  if (queries == 0 || index << a.cache.block_shift >= length) return;
  if (threadIdx.x == 0 && !is_value) table[seq * int64_t{a.max_blocks} + index] = blockIdx.x;
  const int block = a.block_table[seq * a.table_stride + index];
  const auto* from = reinterpret_cast<const uint2*>(row<Fp8>(is_value ? a.cache.values : a.cache.keys, block));
  auto* to = reinterpret_cast<uint4*>(row<T>(is_value ? wide.values : wide.keys, blockIdx.x));
  const T* scales = coding<T>(a, is_value ? kValueScales : kKeyScales, 0);
#pragma unroll 4
  for (int i = threadIdx.x; i < block_elements(a) / 8; i += kWidenThreads) {
    const uint2 codes = from[i];
    to[i] = Fp8Columns<T>(scales + 8 * i % width)(codes.x, codes.y);
  }
}

bool fits_widened(const AttentionArgs& a) {
  return int64_t{a.seqs - a.num_decodes} * blocks_in_sight(a) <= kWidenedBytes / 4 / block_elements(a);
}

AttentionArgs widen_cache(const Queue& queue, const AttentionArgs& a, Scratch& scratch) {
  const int each = blocks_in_sight(a), blocks = (a.seqs - a.num_decodes) * each;
  auto* memory = reinterpret_cast<uint16_t*>(scratch.floats(kWidenedBytes / 4));
  auto* table = reinterpret_cast<int32_t*>(scratch.floats(int64_t{a.seqs} * a.max_blocks));
  AttentionArgs wide = a;
  wide.block_table = table, wide.table_stride = a.max_blocks;
  wide.cache.keys = {memory, block_elements(a)}, wide.cache.values = {memory + kWidenedBytes / 4, block_elements(a)};
  wide.cache.blocks = blocks, wide.cache.coding = nullptr;
  if (blocks == 0) return wide;
  with_16_bit_type(a.dtype, [&](auto type) {
    launch<widen_cache_kernel<decltype(type)>>(queue, dim3(blocks, 2), kWidenThreads, a, wide.cache, table, each);
  });
  return wide;
}

}  // namespace pinion::cuda
