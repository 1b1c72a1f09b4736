// The arguments of an adapter's term. Plain data only, as in arguments.h.
#pragma once

#include "common/arguments.h"

namespace pinion {

// MAX_LORA_RANK in engine/config.py.
constexpr int kMaxRank = 512;
// A query, a key and a value.
constexpr int kMaxParts = 3;

// Part p owns the columns from `bounds[p]` to `bounds[p + 1]`. To those of a row with slot s, it adds
// `x[row] @ down[s, p, :rank].T @ up[s, :rank]`, where rank is `ranks[s, p]`.
struct LowRankArgs {
  DType dtype;
  Rows x, y;
  Rows down;  // By slot, each [parts, max_rank, inputs].
  Rows up;    // By slot, each [max_rank, outputs] with rows `up_stride` apart.
  Rows ranks;
  const int32_t* row_slots;
  int64_t up_stride;
  int rows, inputs, slots, parts, max_rank;
  int bounds[kMaxParts + 1];
  bool invariant;
};

}  // namespace pinion
