// The kernels among which `attention` chooses.
#pragma once

#include "cuda/kernels.h"

namespace pinion::cuda {

// Takes every sequence, at any dtype and alignment.
void plain_attention(const Queue&, const AttentionArgs&);

// The others need a 16-bit dtype and 16-byte alignment.
void decode_attention(const Queue&, const AttentionArgs&, Scratch&);

// The prefill kernels also take the prefixes that decodes share, and leave records of them for decode_attention. In an
// invariant call they take the decodes themselves, so that a query meets the same arithmetic in any step.
enum class Tiles { Prefills, Prefixes, Decodes };
void prefill_attention(const Queue&, const AttentionArgs&, Tiles);
bool suits_hopper_prefill(const Queue&, const AttentionArgs&);
void hopper_prefill_attention(const Queue&, const AttentionArgs&, Tiles, Scratch&);

// Finishes the decodes whose segments went to slots of their own.
void merge_segments(const Queue&, const AttentionArgs&);

// Hopper's kernel reads only 16 bits. These give it a copy of what the prefills see of an FP8 cache.
bool fits_widened(const AttentionArgs&);
AttentionArgs widen_cache(const Queue&, const AttentionArgs&, Scratch&);

}  // namespace pinion::cuda
