// Chooses the kernels for a call of paged_attention.
#ifndef __CUDA_ARCH__

#include "cuda/attention/rows.cuh"

namespace pinion::cuda {

static bool suits_tensor_cores(const AttentionArgs& a) {
  const Cache& cache = a.cache;
  return a.dtype != DType::Float32 && Alignment(a.dtype).holds(a.q, a.out, cache.keys, cache.values, cache.coding) &&
         (!cache.coding || (cache.keys.stride | cache.values.stride | a.head_size) % 16 == 0);
}

void attention(const Queue& queue, AttentionArgs a, Scratch& scratch) {
  if (!suits_tensor_cores(a)) return plain_attention(queue, a);
  const auto attend = [&](Tiles tiles) {
    if (!suits_hopper_prefill(queue, a) || (a.cache.coding && (tiles == Tiles::Prefixes || !fits_widened(a)))) {
      return prefill_attention(queue, a, tiles);
    }
    hopper_prefill_attention(queue, a.cache.coding ? widen_cache(queue, a, scratch) : a, tiles, scratch);
  };
  if (a.num_decodes > 0) {
    if (a.prefixes.lines) {
      a.prefixes.records = scratch.floats(int64_t{a.prefixes.size} * a.heads * record_size(a));
      attend(Tiles::Prefixes);
    }
    decode_attention(queue, a, scratch);
  }
  if (a.num_decodes < a.seqs) attend(Tiles::Prefills);
}

}  // namespace pinion::cuda

#endif
