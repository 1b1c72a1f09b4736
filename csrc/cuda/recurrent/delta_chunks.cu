// The delta rule on tensor cores, 32 tokens at a time (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024).
//
// Within a chunk, let g[i] be the decay from its start to token i, and b[i] that token's strength. With K, Q and V its
// rows, and S the state before it:
//
//   A[i, j] = b[i] g[i] / g[j] K[i].K[j] for j < i        U = (I + A)^-1 b (V - g K S)     what each token adds
//   P[i, j] = g[i] / g[j] Q[i].K[j] for j <= i            O = g Q S + P U                  the results
//                                                         S = g[last] (S + K^T U / g)      the next state
//
// The left side needs no state, so one kernel works it out for all chunks at once. A second goes through a sequence's
// chunks in order, and a third normalises and gates. Keys and queries are multiplied as they come, and their lengths
// are part of the factors. The state is kept in float32, and rounded only as an operand.
#include "cuda/async_copy.cuh"
#include "cuda/mma.cuh"
#include "cuda/recurrent/common.cuh"

namespace pinion::cuda {
namespace chunked {

constexpr int kTokens = 32, kWarps = 4, kThreads = 32 * kWarps;

// Of one head in one chunk.
template <class T>
struct alignas(16) Summary {
  T mixes[kTokens][2 * kTokens];                                         // A row of (I + A)^-1 b, and then of P.
  float recall[kTokens], read[kTokens], write[kTokens], decay[kTokens];  // The factors of K S, Q S, U and S.
};

// Chunks are numbered so that each sequence finds its own without a sum over the others. Some numbers stay unused.
__device__ inline int first_chunk(const StateMoves& m, int sequence) {
  return m.query_start[sequence] / kTokens + sequence;
}

__device__ inline bool is_chunked(const StateMoves& m, int sequence) {
  return m.targets[sequence] >= 0 && m.query_start[sequence + 1] - m.query_start[sequence] > kMostUnchunkedRows;
}

struct Chunk {
  int first, count;

  __device__ Chunk(const StateMoves& m, int number) {
    int sequence = 0;
    for (int end = m.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      first_chunk(m, middle) <= number ? sequence = middle : end = middle;
    }
    const int own = number - first_chunk(m, sequence);
    first = m.query_start[sequence] + own * kTokens;
    count = own >= 0 && is_chunked(m, sequence) ? min(kTokens, m.query_start[sequence + 1] - first) : 0;
  }
};

// A warp takes a head. As in skinny_linear.cu, a thread's operands are whatever 16 bytes of a row it can load at once.
template <class T>
__global__ void __launch_bounds__(kThreads) summary_kernel(const DeltaRuleArgs a, Summary<T>* summaries) {
  struct Shared {
    alignas(16) float lower[kTokens][kTokens + 4];
    float key_scales[kTokens], query_scales[kTokens], logs[kTokens], strengths[kTokens];
  };
  __shared__ Shared of_warp[kWarps];
  Shared& shared = of_warp[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, quad = lane / 4, quad_lane = lane % 4;
  const Head<T> head(a, blockIdx.y * kWarps + threadIdx.x / 32);
  await_previous_kernel();
  const Chunk chunk(a.moves, blockIdx.x);
  if (chunk.count <= 0 || head.index >= a.heads) return;
  Summary<T>& summary = summaries[int64_t{blockIdx.x} * a.heads + head.index];

  // A lane has a token's gates. Spare tokens neither decay nor add.
  const float strength = lane < chunk.count ? head.strength(chunk.first + lane) : 0;
  float log = lane < chunk.count ? head.log_decay(chunk.first + lane) : 0;
  float by_key[2][4][4] = {}, by_query[2][4][4] = {}, query_squares[4][4] = {};
#pragma unroll 2
  for (int column = 8 * quad_lane; column < kMaxStateSize; column += 32) {
    uint4 k[4], q[4];
#pragma unroll
    for (int n = 0, token = quad; n < 4; ++n, token += 8) {
      const bool inside = token < chunk.count && column < a.key_size;
      k[n] = inside ? *reinterpret_cast<const uint4*>(head.key(chunk.first + token) + column) : uint4{};
      q[n] = inside ? *reinterpret_cast<const uint4*>(head.query(chunk.first + token) + column) : uint4{};
    }
    const auto add = [](float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& right) {
      mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
      mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, right.z, right.w);
    };
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      add(query_squares[n], q[n], q[n], q[n]);
#pragma unroll
      for (int s = n / 2; s < 2; ++s) {
        add(by_key[s][n], k[2 * s], k[2 * s + 1], k[n]), add(by_query[s][n], q[2 * s], q[2 * s + 1], k[n]);
      }
    }
  }
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float before = __shfl_up_sync(kWholeWarp, log, step);
    if (lane >= step) log += before;
  }
  shared.logs[lane] = log, shared.strengths[lane] = strength;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    if (quad_lane != quad / 2) break;  // The others hold nothing of the diagonal.
    const float* const keys = by_key[n / 2][n] + n % 2 * 2;
    shared.key_scales[8 * n + quad] = inverse_length(quad % 2 ? keys[1] : keys[0]);
    shared.query_scales[8 * n + quad] =
        inverse_length(quad % 2 ? query_squares[n][1] : query_squares[n][0]) * rsqrtf(a.key_size);
  }
  __syncwarp();
  const float whole = shared.logs[kTokens - 1];
  summary.recall[lane] = expf(log) * shared.key_scales[lane],
  summary.read[lane] = expf(log) * shared.query_scales[lane];
  summary.write[lane] = expf(whole - log) * shared.key_scales[lane], summary.decay[lane] = expf(whole);

#pragma unroll
  for (int tile = 0; tile < 16; ++tile) {
    const int down = tile / 4, n = tile % 4, i = 8 * down + quad, j = 8 * n + 2 * quad_lane;
    float reads[2] = {};
#pragma unroll
    for (int c = 0; c < 2 && n <= down; ++c) {
      const float factor = __expf(shared.logs[i] - shared.logs[j + c]) * shared.key_scales[j + c];
      const int at = down % 2 * 2 + c;
      shared.lower[i][j + c] = by_key[down / 2][n][at] * factor * shared.key_scales[i] * shared.strengths[i];
      if (j + c <= i) reads[c] = by_query[down / 2][n][at] * factor * shared.query_scales[i];
    }
    *reinterpret_cast<uint32_t*>(&summary.mixes[i][kTokens + j]) = narrow_pair<T>(reads[0], reads[1]);
  }
  __syncwarp();

  // A lane solves for a column, by forward substitution.
  float solved[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    solved[i] = i == lane ? strength : 0;
#pragma unroll
    for (int j = 0; j < i; ++j) solved[i] = fmaf(-shared.lower[i][j], solved[j], solved[i]);
    summary.mixes[i][lane] = narrow<T>(solved[i]);
  }
}

// A chunk's rows in shared memory. Their 16-byte pieces change places from row to row, to spread over the banks.
template <int kPieces>
struct Tile {
  static constexpr int kBytes = kTokens * kPieces * 16;
  uint32_t base;

  __device__ uint32_t at(int token, int piece) const { return base + (token * kPieces + (piece ^ token % 8)) * 16; }

  // Two mma's right operands: 16 tokens by 16 columns, the second 8 tokens last.
  __device__ uint32_t square(int half, int step) const {
    const int lane = threadIdx.x % 32;
    return at(16 * half + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
  }

  // What lies past `tokens` or `columns` becomes zeros.
  template <class T>
  __device__ void copy(const T* from, int64_t stride, int tokens, int columns) const {
    const int piece = threadIdx.x % kPieces;
#pragma unroll
    for (int i = 0, token = threadIdx.x / kPieces; i < kTokens * kPieces / kThreads; ++i, token += kThreads / kPieces) {
      copy_16_bytes(at(token, piece), uint64_t(from + token * stride + 8 * piece),
                    token < tokens && 8 * piece < columns);
    }
  }
};

constexpr int kColumns = 16 * kWarps, kStages = 3, kFactorBytes = 4 * kTokens * sizeof(float);

struct Stage {
  using Keys = Tile<kMaxStateSize / 8>;
  using Values = Tile<kColumns / 8>;
  using Mixes = Tile<2 * kTokens / 8>;
  static constexpr int kBytes = 2 * Keys::kBytes + Values::kBytes + Mixes::kBytes + kFactorBytes;
  Keys keys, queries;
  Values values;
  Mixes mixes;
  const float* factors;

  __device__ explicit Stage(const char* memory)
      : keys{shared_address(memory)},
        queries{keys.base + Keys::kBytes},
        values{queries.base + Keys::kBytes},
        mixes{values.base + Values::kBytes},
        factors(reinterpret_cast<const float*>(memory + kBytes - kFactorBytes)) {}
};

// Two neighbouring tiles of sums as the left operand of the next product.
template <class T>
__device__ void as_operand(uint32_t (&operand)[4], const float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = narrow_pair<T>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// sums[16, tokens] += left[16, 16] times the transpose of one step of the tile's columns, from token 16 * first_half
// on.
template <class T, class Right>
__device__ void add_product(float (&sums)[4][4], const uint32_t (&left)[4], const Right& tile, int step,
                            int first_half) {
#pragma unroll
  for (int half = first_half; half < 2; ++half) {
    uint32_t right[4];
    load_matrices(right, tile.square(half, step));
    mma<T>(sums[2 * half], left, right[0], right[1]), mma<T>(sums[2 * half + 1], left, right[2], right[3]);
  }
}

__device__ inline void scale_tokens(float (&sums)[4][4], const float* factors) {
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const float2 pair = reinterpret_cast<const float2*>(factors)[4 * n + threadIdx.x % 4];
    sums[n][0] *= pair.x, sums[n][1] *= pair.y, sums[n][2] *= pair.x, sums[n][3] *= pair.y;
  }
}

// A warp has 16 columns of the state, and works on the transposes of S, U and O. Each product is then the left operand
// of the next without leaving its registers, and no warp needs another's.
template <class T>
__device__ __forceinline__ void advance(float (&state)[kMaxStateSize / 8][4], float (&results)[4][4],
                                        const Stage& from) {
  const int lane = threadIdx.x % 32;
  float missing[4][4] = {}, added[4][4] = {};
  uint32_t left[4];
#pragma unroll
  for (int step = 0; step < kMaxStateSize / 16; ++step) {
    as_operand<T>(left, state + 2 * step);
    add_product<T>(missing, left, from.keys, step, 0), add_product<T>(results, left, from.queries, step, 0);
  }
  scale_tokens(missing, from.factors), scale_tokens(results, from.factors + kTokens);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Pack<T, 8> values;
    load_transposed(values.words, from.values.square(half, threadIdx.x / 32));
#pragma unroll
    for (int i = 0; i < 8; ++i) missing[2 * half + i / 4][i % 4] = values[i] - missing[2 * half + i / 4][i % 4];
    as_operand<T>(left, missing + 2 * half);
    add_product<T>(added, left, from.mixes, half, half);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    as_operand<T>(left, added + 2 * half);
    add_product<T>(results, left, from.mixes, 2 + half, half);
  }
  scale_tokens(added, from.factors + 2 * kTokens);
  const float decay = from.factors[3 * kTokens];
#pragma unroll
  for (int i = 0; i < kMaxStateSize / 2; ++i) state[i / 4][i % 4] *= decay;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    as_operand<T>(left, added + 2 * half);
#pragma unroll
    for (int step = 0; step < kMaxStateSize / 16; ++step) {
      uint32_t right[4];
      load_transposed(right, from.keys.at(16 * half + lane % 16, 2 * step + lane / 16));
      mma<T>(state[2 * step], left, right[0], right[1]), mma<T>(state[2 * step + 1], left, right[2], right[3]);
    }
  }
}

__device__ inline uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class T>
__global__ void __launch_bounds__(kThreads) state_kernel(const DeltaRuleArgs a, const Summary<T>* summaries) {
  extern __shared__ __align__(128) char ring[];
  const StateMoves& m = a.moves;
  const Head<T> head(a, blockIdx.y);
  const int lane = threadIdx.x % 32, first_column = blockIdx.x * kColumns, sequence = blockIdx.z;
  const int own_column = first_column + threadIdx.x / 32 * 16;
  await_previous_kernel();
  if (!is_chunked(m, sequence)) return;
  const int source = m.sources[sequence], begin = m.query_start[sequence], end = m.query_start[sequence + 1];
  summaries += int64_t{first_chunk(m, sequence)} * a.heads + head.index;

  const auto load = [&](int chunk) {
    if (const int first = begin + chunk * kTokens; first < end) {
      const Stage to(ring + chunk % kStages * Stage::kBytes);
      const Summary<T>& summary = summaries[int64_t{chunk} * a.heads];
      to.keys.copy(head.key(first), a.qkv.stride, end - first, a.key_size);
      to.queries.copy(head.query(first), a.qkv.stride, end - first, a.key_size);
      to.values.copy(head.value(first) + first_column, a.qkv.stride, end - first, a.value_size - first_column);
      to.mixes.copy(summary.mixes[0], 2 * kTokens, kTokens, 2 * kTokens);
      if (const int byte = 16 * threadIdx.x; byte < kFactorBytes) {
        copy_16_bytes(shared_address(to.factors) + byte, uint64_t(summary.recall) + byte, true);
      }
    }
    commit_copies();
  };
  float state[kMaxStateSize / 8][4] = {};
  const auto each_number = [&](float* memory, const auto& body) {
#pragma unroll
    for (int i = 0; i < kMaxStateSize / 2; ++i) {
      const int key = i / 4 * 8 + lane % 4 * 2 + i % 2, column = own_column + lane / 4 + i % 4 / 2 * 8;
      if (key < a.key_size && column < a.value_size) body(state[i / 4][i % 4], memory[key * a.value_size + column]);
    }
  };

#pragma unroll 1
  for (int chunk = 0; chunk < kStages - 1; ++chunk) load(chunk);
  if (source >= 0) each_number(head.state(source), [](float& held, float& stored) { held = stored; });
#pragma unroll 1
  for (int chunk = 0, first = begin; first < end; ++chunk, first += kTokens) {
    await_copies<kStages - 2>();
    __syncthreads();
    load(chunk + kStages - 1);
    float results[4][4] = {};
    advance<T>(state, results, Stage(ring + chunk % kStages * Stage::kBytes));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t pair = transposed(narrow_pair<T>(results[i / 2][i % 2 * 2], results[i / 2][i % 2 * 2 + 1]));
      const int token = first + i / 2 * 8 + lane / 4, column = own_column + i % 2 * 8 + lane % 4 * 2;
      if (token < end && column < a.value_size) *reinterpret_cast<uint32_t*>(head.out(token) + column) = pair;
    }
  }
  each_number(head.state(m.targets[sequence]), [](float& held, float& stored) { stored = held; });
}

// A block takes a head of a chunk, and 16 lanes a token.
template <class T>
__global__ void __launch_bounds__(kThreads) gate_kernel(const DeltaRuleArgs a) {
  using P = Pack<T, 8>;
  constexpr int kLanes = kMaxStateSize / 8, kPass = kThreads / kLanes;
  const Head<T> head(a, blockIdx.y);
  const int column = threadIdx.x % kLanes * 8;
  join_queue();
  const Chunk chunk(a.moves, blockIdx.x);
  if (chunk.count <= 0) return;
  const int first = chunk.first + threadIdx.x / kLanes, end = column < a.value_size ? chunk.first + chunk.count : 0;
  P results[kTokens / kPass] = {}, gates[kTokens / kPass] = {};
  float weights[8];
#pragma unroll
  for (int i = 0, token = first; i < kTokens / kPass; ++i, token += kPass) {
    if (token >= end) continue;
    results[i] = *reinterpret_cast<const P*>(head.out(token) + column);
    gates[i] = *reinterpret_cast<const P*>(head.gate(token) + column);
  }
#pragma unroll
  for (int c = 0; c < 8; ++c) weights[c] = column < a.value_size ? a.norm_weight[column + c] : 0;
#pragma unroll
  for (int i = 0, token = first; i < kTokens / kPass; ++i, token += kPass) {
    float squares = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) squares = fmaf(results[i][c], results[i][c], squares);
    const float scale = rsqrtf(sum_over_lanes<kLanes>(squares) / a.value_size + a.eps);
    const P y = P::of([&](int c) { return results[i][c] * scale * weights[c] * gates[i][c] * sigmoid(gates[i][c]); });
    if (token < end) *reinterpret_cast<P*>(head.out(token) + column) = y;
  }
}

}  // namespace chunked

void chunked_delta_rule(const Queue& queue, const DeltaRuleArgs& a, Scratch& scratch) {
  using namespace chunked;
  const int chunks = a.moves.rows / kTokens + a.moves.sequences;
  with_16_bit_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    auto* summaries = reinterpret_cast<Summary<T>*>(scratch.floats(sizeof(Summary<T>) / 4 * chunks * a.heads));
    launch<summary_kernel<T>>(queue, dim3(chunks, divide_up(a.heads, kWarps)), kThreads, a, summaries);
    const dim3 grid(divide_up(a.value_size, kColumns), a.heads, a.moves.sequences);
    launch<state_kernel<T>, kStages * Stage::kBytes>(queue, grid, kThreads, a, summaries);
    launch<gate_kernel<T>>(queue, dim3(chunks, a.heads), kThreads, a);
  });
}

}  // namespace pinion::cuda
