// Checks of what the index tensors hold, made before a kernel writes anything.
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <unordered_set>

#include "cpu/runtime.h"

namespace pinion::cpu {

void check_indices(const AttentionArgs& a) {
  STD_TORCH_CHECK(a.query_start[0] == 0 && a.query_start[a.seqs] <= a.tokens,
                  "paged_attention: query_start must run from 0 to at most the ", a.tokens, " tokens of q");
  const int shift = a.cache.block_shift;
  for (int seq = 0; seq < a.seqs; ++seq) {
    const int64_t queries = int64_t{a.query_start[seq + 1]} - a.query_start[seq], length = a.seq_lens[seq];
    STD_TORCH_CHECK(seq < a.num_decodes ? queries == 1 : queries >= 0 && queries <= a.max_query_len,
                    "paged_attention: sequence ", seq, " has ", queries, " queries, but num_decodes is ", a.num_decodes,
                    " and max_query_len is ", a.max_query_len);
    if (length == 0 || queries == 0) continue;
    STD_TORCH_CHECK(length >= queries && length <= a.max_blocks << shift, "paged_attention: seq_lens[", seq, "] is ",
                    length, ", outside its ", queries, " queries to the block table's ", a.max_blocks << shift);
    const int32_t* table = a.block_table + seq * a.table_stride;
    for (int64_t i = std::max<int64_t>(0, length - queries - a.window + 1) >> shift; i <= (length - 1) >> shift; ++i) {
      STD_TORCH_CHECK(table[i] >= 0 && table[i] < a.cache.blocks, "paged_attention: block_table[", seq, ", ", i,
                      "] is ", table[i], ", outside the cache's ", a.cache.blocks, " blocks");
    }
  }
}

void check_indices(const RopeCacheArgs& a) {
  const int64_t slots = a.cache.blocks << a.cache.block_shift;
  for (int i = 0; i < a.tokens; ++i) {
    STD_TORCH_CHECK(!a.cos_sin || (a.positions[i] >= 0 && a.positions[i] < a.max_positions), "positions[", i, "] is ",
                    a.positions[i], ", outside the ", a.max_positions, " rows of cos_sin");
    STD_TORCH_CHECK(!a.slots || a.slots[i] < slots, "slots[", i, "] is ", a.slots[i], ", outside the cache's ", slots,
                    " slots");
  }
}

void check_indices(const CopyArgs& a) {
  std::unordered_set<int32_t> used;
  for (int i = 0; i < 2 * a.count; ++i) {
    STD_TORCH_CHECK(a.pairs[i] >= 0 && a.pairs[i] < a.blocks, "copy_blocks: block ", a.pairs[i],
                    " is outside the pool's ", a.blocks, " blocks");
    if (i % 2 == 0) used.insert(a.pairs[i]);
  }
  for (int i = 1; i < 2 * a.count; i += 2) {
    STD_TORCH_CHECK(used.insert(a.pairs[i]).second, "copy_blocks: destination ", a.pairs[i],
                    " appears twice in pairs; the copies run at once, so make dependent ones in separate calls");
  }
}

void check_indices(const PenaltyArgs& a) {
  for (int i = 0; i < a.rows; ++i) {
    STD_TORCH_CHECK(a.penalties[i].slot < a.slots, "penalise: row ", i, " has slot ", a.penalties[i].slot,
                    ", outside the ", a.slots, " rows of counts");
  }
}

void check_indices(const LookupArgs& a) {
  for (int i = 0; i < a.count; ++i) {
    STD_TORCH_CHECK(a.indices[i] >= 0 && a.indices[i] < a.matrix.outputs, "narrow_lookup: indices[", i, "] is ",
                    a.indices[i], ", outside the ", a.matrix.outputs, " rows of the panels");
  }
}

}  // namespace pinion::cpu
