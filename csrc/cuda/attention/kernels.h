// The kernels among which `attention` chooses.
#pragma once

#include "cuda/kernels.h"

namespace pinion::cuda {

// Takes every sequence, at any dtype and alignment.
void plain_attention(const Queue&, const AttentionArgs&);

// The others need a 16-bit dtype and 16-byte alignment.
void decode_attention(const Queue&, const AttentionArgs&, Scratch&);

// The prefill kernels also take the prefixes that decodes share, and leave records of them for decode_attention.
enum class Tiles { Prefills, Prefixes };
void prefill_attention(const Queue&, const AttentionArgs&, Tiles);
bool suits_hopper_prefill(const Queue&, const AttentionArgs&);
void hopper_prefill_attention(const Queue&, const AttentionArgs&, Tiles, Scratch&);

// Hopper's kernel reads only 16 bits. These give it a copy of what the prefills see of an FP8 cache.
bool fits_widened(const AttentionArgs&);
AttentionArgs widen_cache(const Queue&, const AttentionArgs&, Scratch&);

}  // namespace pinion::cuda
