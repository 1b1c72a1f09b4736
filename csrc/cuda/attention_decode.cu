// Split-KV attention for decodes.
//
// A block takes up to 16 heads of a group through its share of a sequence's keys. Its warps take runs of keys in
// turn, each through a pipeline of its own with no barrier, and merge their results at the end. Where a sequence is
// shared among blocks, a second kernel merges theirs. The keys of a shared prefix have been read before, by a prefill
// kernel, and the first block merges what that left.
#include "cuda/attention/coded_warp.cuh"

namespace pinion::cuda {

constexpr int kDecodeRows = 16;
constexpr int kMaxSplits = 64;
constexpr int kMinRunsASplit = 4;

// An FP8 cache has twice the keys in the same bytes.
__host__ __device__ constexpr int keys_a_step(bool fp8) { return fp8 ? 2 * kRun : kRun; }

template <class T, int kHeadSize, bool kFp8>
struct Decode {
  // Five, because a third block on a multiprocessor spreads a single wave of blocks unevenly.
  static constexpr int kWarps = kHeadSize <= 64 ? 8 : kHeadSize <= 128 ? 5 : 2;
  static constexpr int kStages = kHeadSize <= 256 ? 2 : 1;
  using Warp = std::conditional_t<kFp8, CodedWarp<T, kHeadSize>, WarpAttention<T, kHeadSize, 1, kRun>>;
  using Queries = SharedTile<kDecodeRows, kHeadSize>;
  static constexpr int kStageBytes = Warp::Keys::kBytes + Warp::Values::kBytes;
  static constexpr int kSharedBytes = Queries::kBytes + kWarps * kStages * kStageBytes;
  static_assert(kSharedBytes + kWarps * kDecodeRows * sizeof(float2) <= kPortableSharedBytes);
  static_assert(kDecodeRows * Warp::kColumns * sizeof(float) <= kStageBytes, "a warp's sums reuse its first stage");
};

// The most blocks that may share a sequence's keys, and where their results wait to be merged.
struct Splits {
  int count;
  float* partials;
};

// How a sequence's keys are shared out. It is settled on the device, where the lengths are.
struct Share {
  int keys, splits;

  __device__ Share(const RowTile& tile, int step, int max_splits)
      : keys(max(kMinRunsASplit * kRun, divide_up(tile.steps(step), max_splits) * step)),
        splits(max(1, tile.steps(keys))) {}
};

// Four columns of a softmax over some of the keys, not yet divided by its total.
struct Partial {
  float4 sums = {};
  float peak = -FLT_MAX, total = 0;

  __device__ void merge(const Partial& other) {
    const float both = fmaxf(peak, other.peak), mine = fast_exp2(peak - both), theirs = fast_exp2(other.peak - both);
    const auto mix = [&](float x, float y) { return x * mine + y * theirs; };
    sums = {mix(sums.x, other.sums.x), mix(sums.y, other.sums.y), mix(sums.z, other.sums.z), mix(sums.w, other.sums.w)};
    peak = both, total = mix(total, other.total);
  }

  template <class T>
  __device__ void write(T* out) const {
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    *reinterpret_cast<uint2*>(out) = {narrow_pair<T>(sums.x * inverse, sums.y * inverse),
                                      narrow_pair<T>(sums.z * inverse, sums.w * inverse)};
  }
};

__device__ inline Partial read_record(const AttentionArgs& a, const float* record, int column) {
  const float2 statistics = *reinterpret_cast<const float2*>(record + a.head_size);
  return {*reinterpret_cast<const float4*>(record + column), statistics.x, statistics.y};
}

// A sequence's rows, with only the keys that follow its shared prefix.
__device__ inline RowTile own_keys(const AttentionArgs& a, int seq, int kv_head, int first_row) {
  RowTile tile(a, seq, kv_head, seq, 1, first_row, kDecodeRows);
  if (a.prefixes.lines) tile.first_key = line(a, kOwnStart)[seq];
  return tile;
}

__device__ inline float* record(const AttentionArgs& a, const Splits& splits, int seq, int head, int split) {
  return splits.partials + (int64_t{seq * a.heads + head} * splits.count + split) * record_size(a);
}

__host__ __device__ inline int row_tiles(const AttentionArgs& a) {
  return divide_up(a.heads / a.kv_heads, kDecodeRows);
}

template <class T, int kHeadSize, bool kFp8>
__global__ void __launch_bounds__(Decode<T, kHeadSize, kFp8>::kWarps * 32)
    decode_kernel(const AttentionArgs a, const Splits splits) {
  using Plan = Decode<T, kHeadSize, kFp8>;
  using Warp = typename Plan::Warp;
  constexpr int kWarps = Plan::kWarps, kStages = Plan::kStages, kColumns = Warp::kColumns;
  constexpr int kStep = keys_a_step(kFp8), kStride = kWarps * kStep;
  extern __shared__ __align__(128) char shared[];
  __shared__ float2 statistics[kWarps][kDecodeRows];
  const int warp_index = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto memory_of = [&](int w) { return shared + Plan::Queries::kBytes + w * kStages * Plan::kStageBytes; };
  const typename Plan::Queries queries{shared_address(shared)};
  const uint32_t ring = shared_address(memory_of(warp_index));
  const auto keys = [&](int stage) { return typename Warp::Keys{ring + stage * Plan::kStageBytes}; };
  const auto values = [&](int stage) { return typename Warp::Values{keys(stage).base + Warp::Keys::kBytes}; };

  // Neighbouring blocks take neighbouring heads, which lie side by side in memory.
  const int kv_head = blockIdx.x % a.kv_heads, row_tile = blockIdx.x / a.kv_heads % row_tiles(a);
  const int seq = blockIdx.x / a.kv_heads / row_tiles(a), split = blockIdx.z, first_column = blockIdx.y * kColumns;
  await_previous_kernel();
  admit_next_kernel();
  const RowTile tile = own_keys(a, seq, kv_head, row_tile * kDecodeRows);
  int first_record = 0, end_record = 0;
  if (a.prefixes.lines && split == 0) {
    first_record = line(a, kFirstRecord)[seq], end_record = line(a, kFirstRecord)[seq + 1];
  }
  const Share share(tile, kStep, splits.count);
  if (split >= share.splits) return;
  const int start = tile.first_run() + split * share.keys, end = min(tile.end_key, start + share.keys);
  const int first_key = start + warp_index * kStep;

  // Empty groups of copies are committed too, so that the number pending always says which have landed.
  const auto block_of = [&](int key) {
    return key < end ? int2{tile.block_of(key, a.cache), kFp8 ? tile.block_of(key + kRun, a.cache) : 0} : int2{};
  };
  const auto load = [&](const auto& to, const Rows& cache, int2 block, int key, int column) {
    if (key < end) {
      kFp8 ? to.load_coded_runs(a, cache, tile, block, key, column, lane)
           : to.template load_run<32>(0, a, cache, tile, block.x, key, column, a.head_size - column, lane);
    }
    commit_copies();
  };
  const auto load_keys = [&](int stage, int2 block, int key) { load(keys(stage), a.cache.keys, block, key, 0); };
  const auto load_values = [&](int stage, int2 block, int key) {
    load(values(stage), a.cache.values, block, key, first_column);
  };
  int2 blocks[kStages];
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) blocks[stage] = block_of(first_key + stage * kStride);
  queries.template load_queries<kWarps * 32>(a, tile, threadIdx.x);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    load_keys(stage, blocks[stage], first_key + stage * kStride);
    load_values(stage, blocks[stage], first_key + stage * kStride);
  }
  await_copies<2 * kStages - 1>();
  __syncthreads();

  Warp warp;
  if constexpr (kFp8) warp.start(a, kv_head);
  Softmax& softmax = warp.softmax[0];
  softmax.positions[0] = softmax.positions[1] = tile.first_position;
  for (int key = first_key, stage = 0; key < end; key += kStride, stage = (stage + 1) % kStages) {
    const int next_key = key + kStages * kStride;
    const int2 next_block = block_of(next_key);
    await_copies<2 * kStages - 1>();
    __syncwarp();
    warp.score(queries, 0, keys(stage));
    __syncwarp();
    load_keys(stage, next_block, next_key);
    warp.weigh(a, key, true);

    await_copies<2 * kStages - 1>();
    __syncwarp();
    warp.add(values(stage));
    __syncwarp();
    load_values(stage, next_block, next_key);
  }

  const auto sums_at = [&](int w, int r, int column) {
    return reinterpret_cast<float*>(memory_of(w)) + r * kColumns + (column ^ r % 4 * 8);  // Spread over the banks.
  };
  softmax.finish();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int r = lane / 4 + 8 * half;
    if (r >= tile.rows) break;
    if (lane % 4 == 0) statistics[warp_index][r] = {softmax.peaks[half], softmax.totals[half]};
#pragma unroll
    for (int g = 0; g < kColumns / 8; ++g) {
      const Pair pair = warp.pair(g, half, first_column);
      *reinterpret_cast<float2*>(sums_at(warp_index, r, pair.column)) = pair.sums;
    }
  }
  __syncthreads();

  for (int i = 4 * threadIdx.x; i < tile.rows * kColumns; i += 4 * kWarps * 32) {
    const int r = i / kColumns, column = first_column + i % kColumns;
    if (column >= a.head_size) continue;
    Partial merged;
    if (a.sinks && split == 0) merged.merge({{}, a.sinks[tile.head(r)] * kLog2E, 1});
#pragma unroll 4
    for (int index = first_record; index < end_record; ++index) {
      merged.merge(read_record(a, prefix_record(a, index, tile.head(r)), column));
    }
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      merged.merge({*reinterpret_cast<float4*>(sums_at(w, r, i % kColumns)), statistics[w][r].x, statistics[w][r].y});
    }
    if (share.splits == 1) {
      merged.write(tile.vector<T>(a.out, r, a.head_size) + column);
    } else {
      float* to = record(a, splits, seq, tile.head(r), split);
      *reinterpret_cast<float4*>(to + column) = merged.sums;
      if (column == 0) *reinterpret_cast<float2*>(to + a.head_size) = {merged.peak, merged.total};
    }
  }
}

// A block for each head, and a warp for each 16 columns, whose eight quads take splits in turn.
template <class T>
__global__ void __launch_bounds__(kMaxHeadSize * 2) merge_kernel(const AttentionArgs a, const Splits splits) {
  const int seq = blockIdx.x / a.heads, head = blockIdx.x % a.heads, quad = threadIdx.x % 32 / 4;
  const int column = threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4;
  admit_next_kernel();
  // The lengths may be read early: decode_kernel had waited for them before it let this kernel start.
  const int count = Share(own_keys(a, seq, 0, 0), keys_a_step(a.cache.coding), splits.count).splits;
  await_previous_kernel();
  if (count == 1) return;

  Partial merged;
#pragma unroll 4
  for (int split = quad; split < count && column < a.head_size; split += 8) {
    merged.merge(read_record(a, record(a, splits, seq, head, split), column));
  }
#pragma unroll
  for (int step = 4; step < 32; step *= 2) {
    const auto other = [&](float x) { return __shfl_xor_sync(kWholeWarp, x, step); };
    const float4 sums = merged.sums;
    merged.merge(
        {{other(sums.x), other(sums.y), other(sums.z), other(sums.w)}, other(merged.peak), other(merged.total)});
  }
  if (quad == 0 && column < a.head_size) merged.write(row<T>(a.out, seq) + head * a.head_size + column);
}

static int count_splits(const Queue& queue, const AttentionArgs& a) {
  const int longest = min(a.max_blocks << a.cache.block_shift, a.window);
  const int to_fill_gpu = 2 * multiprocessors(queue) / (a.num_decodes * a.kv_heads * row_tiles(a));
  return max(1, min(kMaxSplits, min(to_fill_gpu, divide_up(longest, kMinRunsASplit * kRun))));
}

void decode_attention(const Queue& queue, const AttentionArgs& a, Scratch& scratch) {
  Splits splits{count_splits(queue, a), nullptr};
  if (splits.count > 1)
    splits.partials = scratch.floats(int64_t{a.num_decodes} * a.heads * splits.count * record_size(a));
  with_16_bit_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    with_head_size(a.head_size, [&](auto size) {
      constexpr int kHeadSize = decltype(size)::value;
      using Plan = Decode<T, kHeadSize, false>;
      static_assert(Plan::kSharedBytes == Decode<T, kHeadSize, true>::kSharedBytes);
      const dim3 grid(a.num_decodes * row_tiles(a) * a.kv_heads, kHeadSize / Plan::Warp::kColumns, splits.count);
      const dim3 block(Plan::kWarps * 32);
      a.cache.coding ? launch<decode_kernel<T, kHeadSize, true>, Plan::kSharedBytes>(queue, grid, block, a, splits)
                     : launch<decode_kernel<T, kHeadSize, false>, Plan::kSharedBytes>(queue, grid, block, a, splits);
    });
    if (splits.count == 1) return;
    launch<merge_kernel<T>>(queue, a.num_decodes * a.heads, divide_up(a.head_size, 16) * 32, a, splits);
  });
}

}  // namespace pinion::cuda
