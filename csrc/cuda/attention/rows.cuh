// Which queries and keys a block works on.
//
// The query heads that share a KV head are laid out as rows, token by token, so that a tile of rows reads each
// key once for the whole group.
#pragma once

#include "cuda/attention/kernels.h"
#include "cuda/launch.cuh"

namespace pinion::cuda {

// Keys are fetched in runs of this many from a multiple of it, so that a run never leaves its cache block.
constexpr int kRun = 16;

// Without a window, invariant attention cuts a row's keys at the multiples of this, and merges the results in order. So
// blocks can share a long decode, and still give what a prefill would. Every kernel's step of keys divides it.
constexpr int kSegment = 2560;

// The last sequence from `first` on whose `start` is at most `index`. A whole warp must call this together.
template <class Start>
__device__ int find_sequence(int first, int seqs, int index, const Start& start) {
  int found = first;
#pragma unroll 1
  for (int base = first + 1; base < seqs; base += 32) {
    const int seq = base + threadIdx.x % 32;
    found += __popc(__ballot_sync(kWholeWarp, seq < seqs && start(seq) <= index));
  }
  return found;
}

__device__ inline const int32_t* line(const AttentionArgs& a, PrefixLine which) {
  return a.prefixes.lines + which * a.prefixes.size;
}

// A record is a head's softmax over some of its keys: the sums, then their peak and total, padded to 16 bytes.
__host__ __device__ inline int record_size(const AttentionArgs& a) { return a.head_size + 4; }

__device__ inline float* prefix_record(const AttentionArgs& a, int record, int head) {
  return a.prefixes.records + (int64_t{record} * a.heads + head) * record_size(a);
}

__device__ inline float* segment_record(const AttentionArgs& a, int token, int head, int slot) {
  return a.segments.records + ((int64_t{token} * a.heads + head) * a.segments.slots + slot) * record_size(a);
}

struct RowTile {
  const int32_t* table;
  // Null but in a piece of a shared prefix. Its tokens are decodes, which it lists here, and they all see all its keys.
  const int32_t* members;
  int kv_head, group;
  uint32_t reciprocal;  // 2^31 / group, rounded up.
  // The first row's token, that token's position, and the row's place in its group.
  int first_token, first_position, first_member;
  int rows;                // 0 or less for a spare tile.
  int first_key, end_key;  // What any row sees: nothing, for padding.
  bool goes_on;            // Whether another segment follows these keys.

  RowTile() = default;

  // At most `max_rows` rows from `first_row` on, of a sequence whose queries begin at token `start`.
  __device__ RowTile(const AttentionArgs& a, int seq, int kv_head, int start, int queries, int first_row, int max_rows)
      : table(a.block_table + seq * a.table_stride),
        members(nullptr),
        kv_head(kv_head),
        group(a.heads / a.kv_heads),
        reciprocal(divide_up(1u << 31, group)),
        first_token(start + first_row / group),
        first_member(first_row % group),
        rows(min(max_rows, queries * group - first_row)),
        goes_on(false) {
    const int length = a.seq_lens[seq];
    const bool empty = length == 0 || rows <= 0;
    first_position = length - queries + (first_token - start);
    first_key = empty ? 0 : max(0, first_position - a.window + 1);
    end_key = empty ? 0 : first_position + token(rows - 1) + 1;
  }

  __device__ static RowTile of_piece(const AttentionArgs& a, int piece, int kv_head, int first_row, int max_rows) {
    const int first = line(a, kFirstMember)[piece];
    RowTile tile(a, line(a, kSequence)[first], kv_head, first, line(a, kMembers)[piece], first_row, max_rows);
    tile.members = line(a, kSequence);
    tile.first_key = line(a, kStart)[piece], tile.end_key = line(a, kEnd)[piece];
    tile.first_position = tile.end_key - 1;
    return tile;
  }

  // (first_member + r) / group, which this gives exactly for groups of up to kMaxHeads.
  __device__ int token(int r) const { return __umulhi(2 * (first_member + r), reciprocal); }
  __device__ int position(int r) const { return min(first_position + token(r), end_key - 1); }
  __device__ int head(int r) const { return (kv_head - token(r)) * group + first_member + r; }

  template <class T>
  __device__ T* vector(const Rows& tensor, int r, int head_size) const {
    const int index = first_token + token(r);
    return row<T>(tensor, members ? members[index] : index) + head(r) * head_size;
  }

  __device__ int first_run() const { return first_key & -kRun; }
  // Where a prefill kernel's steps begin. Those of an invariant call must not move with the tile's first row.
  __device__ int first_step(const AttentionArgs& a, int keys) const {
    return a.invariant ? first_key / keys * keys : first_run();
  }
  __device__ int steps(int keys) const { return end_key == 0 ? 0 : divide_up(end_key - first_run(), keys); }

  // Whether some row must not see some of the `keys` keys from `key` on.
  __device__ bool needs_mask(int key, int keys, int window) const {
    return key + keys - 1 > first_position || key < end_key - window;
  }

  // Keys past the end get the last block, so that no stale table entry is read.
  __device__ int block_of(int key, const Cache& cache) const {
    return table[min(key, end_key - 1) >> cache.block_shift];
  }
};

// Calls `body` with the smallest built head size that is large enough. Kernels fill the difference with zeros.
template <class Body>
void with_head_size(int head_size, const Body& body) {
  if (head_size <= 64) return body(std::integral_constant<int, 64>{});
  if (head_size <= 128) return body(std::integral_constant<int, 128>{});
  if (head_size <= 256) return body(std::integral_constant<int, 256>{});
  body(std::integral_constant<int, kMaxHeadSize>{});
}

}  // namespace pinion::cuda
