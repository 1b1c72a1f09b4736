// Chooses the kernels for a call of paged_attention.
#ifndef __CUDA_ARCH__

#include "cuda/attention/rows.cuh"

namespace pinion::cuda {

void attention(const Queue& queue, AttentionArgs a, Scratch& scratch) {
  if (a.dtype == DType::Float32 || !Alignment(a.dtype).holds(a.q, a.out, a.cache.keys, a.cache.values)) {
    return plain_attention(queue, a);
  }
  const auto attend = [&](Tiles tiles) {
    suits_hopper_prefill(queue, a) ? hopper_prefill_attention(queue, a, tiles, scratch)
                                   : prefill_attention(queue, a, tiles);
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
