// Chooses the kernels for a call of paged_attention.
#ifndef __CUDA_ARCH__

#include "cuda/attention/rows.cuh"

namespace pinion::cuda {

static bool suits_tensor_cores(const AttentionArgs& a) {
  const Cache& cache = a.cache;
  return a.dtype != DType::Float32 && Alignment(a.dtype).holds(a.q, a.out, cache.keys, cache.values, cache.coding) &&
         (!cache.coding || (cache.keys.stride | cache.values.stride | a.head_size) % 16 == 0);
}

// One kernel takes every query, and is chosen by the layer alone.
static void invariant_attention(const Queue& queue, AttentionArgs a, Scratch& scratch) {
  const auto attend = [&](Tiles tiles, int tokens, int slots, int sharers) {
    const int64_t floats = int64_t{tokens} * a.heads * slots * record_size(a);
    a.segments = {a.window == kNoWindow ? scratch.floats(floats) : nullptr, slots, sharers};
    suits_hopper_prefill(queue, a) && !a.cache.coding ? hopper_prefill_attention(queue, a, tiles, scratch)
                                                      : prefill_attention(queue, a, tiles);
  };
  if (a.num_decodes > 0) {
    const int segments = a.window == kNoWindow ? divide_up(a.max_blocks << a.cache.block_shift, kSegment) : 1;
    const int sharers = max(1, min(segments, multiprocessors(queue) / (a.num_decodes * a.kv_heads)));
    attend(Tiles::Decodes, a.num_decodes, sharers > 1 ? segments : 1, sharers);
    if (sharers > 1) merge_segments(queue, a);
  }
  if (a.num_decodes < a.seqs) attend(Tiles::Prefills, a.tokens, 1, 1);
}

void attention(const Queue& queue, AttentionArgs a, Scratch& scratch) {
  if (!suits_tensor_cores(a)) return plain_attention(queue, a);
  if (a.invariant) return invariant_attention(queue, a, scratch);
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
