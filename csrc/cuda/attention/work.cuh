// The tiles of rows that a prefill kernel goes through, as numbered items.
#pragma once

#include "cuda/attention/rows.cuh"

namespace pinion::cuda {

// Blocks take a sequence's KV heads one after another once its keys and values fill this much of L2.
constexpr int kCachedBytes = 16 << 20;

struct Work {
  Tiles tiles;
  int rows, items;  // The most rows in a tile. The number of items follows from shapes alone, so some are spare.

  Work(const AttentionArgs& a, Tiles tiles, int rows) : tiles(tiles), rows(rows) {
    const int64_t seqs = a.seqs - a.num_decodes, tokens = llmin(a.tokens - a.num_decodes, seqs * a.max_query_len);
    const int group = a.heads / a.kv_heads;
    items = a.kv_heads * (tiles == Tiles::Prefixes  ? a.prefixes.size
                          : tiles == Tiles::Decodes ? a.num_decodes * divide_up(group, rows) * a.segments.sharers
                                                    : tokens * group / rows + seqs);
  }

  // Goes from `item` to the `next`. A whole warp must call this together.
  template <class Next, class Body>
  __device__ __forceinline__ void for_each_tile(const AttentionArgs& a, int item, const Next& next,
                                                const Body& body) const {
    const int group = a.heads / a.kv_heads;
    // An item is several tiles if it is a piece with many rows, or has several segments.
    for (int done = 0; item < items;) {
      RowTile tile;
      bool more = false;
      if (tiles == Tiles::Prefixes) {
        const int piece = item / a.kv_heads, all_rows = line(a, kMembers)[piece] * group;
        if (all_rows == 0) return;
        tile = RowTile::of_piece(a, piece, item % a.kv_heads, done * rows, rows);
        more = (done + 1) * rows < all_rows;
      } else {
        int sharer = 0;
        tile = tiles == Tiles::Prefills ? prefill_tile(a, item) : decode_tile(a, item, sharer);
        if (a.segments.records) {
          const int end = tile.end_key;
          tile.first_key = (sharer + done * a.segments.sharers) * kSegment;
          tile.end_key = min(end, tile.first_key + kSegment), tile.goes_on = tile.end_key < end;
          if (sharer > 0 && tile.first_key >= end) tile.rows = 0;
          more = tile.first_key + a.segments.sharers * kSegment < end;
        }
      }
      if (tile.rows > 0) body(tile);
      done = more ? done + 1 : 0;
      if (!more) item = next(item);
    }
  }

 private:
  // Neighbouring items take neighbouring heads, which lie side by side in memory.
  __device__ RowTile decode_tile(const AttentionArgs& a, int item, int& sharer) const {
    const int rest = item / a.kv_heads / a.num_decodes, seq = item / a.kv_heads % a.num_decodes;
    sharer = rest % a.segments.sharers;
    return RowTile(a, seq, item % a.kv_heads, seq, 1, rest / a.segments.sharers * rows, rows);
  }

  // Each sequence has room for its tiles wherever the boundaries fall, at the price of at most one spare. The count
  // runs backwards, so that a sequence's longest rows start first.
  __device__ RowTile prefill_tile(const AttentionArgs& a, int item) const {
    const int group = a.heads / a.kv_heads, back = items - 1 - item;
    const auto first_tile = [&](int seq) {
      return (a.query_start[seq] - a.num_decodes) * group / rows + seq - a.num_decodes;
    };
    const int seq = find_sequence(a.num_decodes, a.seqs, back / a.kv_heads, first_tile);
    const int first_token = a.query_start[seq], queries = a.query_start[seq + 1] - first_token;
    const int index = back - first_tile(seq) * a.kv_heads, count = divide_up(queries * group, rows);
    const bool by_head = min(a.seq_lens[seq], a.window) > kCachedBytes / 4 / (a.kv_heads * a.head_size);
    if (by_head && index < count * a.kv_heads) {
      return RowTile(a, seq, index / count, first_token, queries, index % count * rows, rows);
    }
    return RowTile(a, seq, index % a.kv_heads, first_token, queries, index / a.kv_heads * rows, rows);
  }
};

}  // namespace pinion::cuda
