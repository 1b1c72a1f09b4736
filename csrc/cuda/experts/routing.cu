// Rows choose their experts, the choices are sorted by expert, and later the results return to their rows.
#include "cuda/experts/kernels.h"
#include "cuda/launch.cuh"

namespace pinion::cuda {

constexpr int kRouteThreads = kMaxExperts, kRouteWarps = kRouteThreads / 32;
constexpr int kChoicesEach = 2048, kMostPlacers = 64, kSumThreads = 128;

template <class Combine>
__device__ float over_warp(float value, const Combine& combine) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

// In the order of the numbers, and above 0. NaN is the largest, so that it reaches the result.
__device__ inline uint32_t sort_key(float x) {
  const uint32_t bits = __float_as_uint(isnan(x) ? INFINITY : x);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A warp takes a row, and each lane `kEach` experts. Lane k returns choice k.
template <class T, int kEach>
__device__ int choose(const RouteArgs& a, int index) {
  const int lane = threadIdx.x % 32;
  float scores[kEach], biases[kEach], most = -INFINITY, sum = 0;
#pragma unroll
  for (int i = 0, e = lane; i < kEach; ++i, e += 32) {
    scores[i] = e < a.experts ? widen(row<T>(a.logits, index)[e]) : -INFINITY;
    biases[i] = e < a.experts && a.bias ? a.bias[e] : 0;
  }
  if (a.scores == Scores::Softmax) {
    for (const float score : scores) most = fmaxf(most, score);
    most = over_warp(most, [](float x, float y) { return fmaxf(x, y); });
    for (float& score : scores) sum += score = expf(score - most);
    sum = 1 / over_warp(sum, [](float x, float y) { return x + y; });
    for (float& score : scores) score *= sum;
  } else {
    for (float& score : scores) score = sqrtf(score > 20 ? score : log1pf(expf(score)));
  }
  uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) keys[i] = lane + 32 * i < a.experts ? sort_key(scores[i] + biases[i]) : 0;

  int choice = 0;
  float weight = 0, total = 1e-20f;
  for (int k = 0; k < a.top; ++k) {
    uint32_t best = 0, own = 0;
    float score = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i] > best) best = keys[i], own = lane + 32 * i, score = scores[i];
    }
    const int e = __reduce_min_sync(kWholeWarp, best == __reduce_max_sync(kWholeWarp, best) ? own : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = lane + 32 * i == e ? 0 : keys[i];
    total += score = __shfl_sync(kWholeWarp, score, e % 32);
    if (lane == k) choice = e, weight = score;
  }
  if (lane < a.top) {
    a.choices[index * a.top + lane] = choice;
    a.weights[index * a.top + lane] =
        weight / (a.normalise ? total : 1) * a.multiplier * (a.scales ? a.scales[choice] : 1);
  }
  return choice;
}

// The sums of both fields over the threads before this one, and in `whole` over all.
__device__ inline int2 sum_before(int2 own, int2& whole) {
  __shared__ int2 of_warp[kRouteWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int x = __shfl_up_sync(kWholeWarp, sum.x, step), y = __shfl_up_sync(kWholeWarp, sum.y, step);
    if (lane >= step) sum.x += x, sum.y += y;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  const int2 other = lane < kRouteWarps ? of_warp[lane] : int2{};
  const auto over_warp = [](int value) -> int { return __reduce_add_sync(kWholeWarp, value); };
  whole = {over_warp(other.x), over_warp(other.y)};
  return {sum.x - own.x + over_warp(lane < warp ? other.x : 0), sum.y - own.y + over_warp(lane < warp ? other.y : 0)};
}

// Every block counts all the choices, so none waits for another, and then places its own part of them. The order of an
// expert's places varies from run to run, and no result depends on it. A thread looks after an expert.
__device__ inline void place(const RouteArgs& a, const int32_t* choices) {
  __shared__ int earlier[kMaxExperts], later[kMaxExperts];
  const int pairs = a.rows * a.top, each = divide_up(pairs, gridDim.x), begin = blockIdx.x * each, e = threadIdx.x;
  earlier[e] = later[e] = 0;
  __syncthreads();
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; first < pairs; first += kAtOnce * kRouteThreads) {
    unsigned experts[kAtOnce];
#pragma unroll
    for (int i = 0, pair = first; i < kAtOnce; ++i, pair += kRouteThreads) {
      experts[i] = pair < pairs ? choices[pair] - a.first : a.held;
    }
#pragma unroll
    for (int i = 0, pair = first; i < kAtOnce; ++i, pair += kRouteThreads) {
      if (experts[i] < a.held) atomicAdd((pair < begin ? earlier : later) + experts[i], 1);
    }
  }
  __syncthreads();
  const int count = earlier[e] + later[e];
  int2 used;
  const auto [start, first_tile] = sum_before({count, divide_up(count, a.tile_rows)}, used);
  earlier[e] += start;
  if (blockIdx.x == 0) {
    for (int done = 0, tile = first_tile; done < count; done += a.tile_rows) {
      a.tiles[tile++] = {e, start + done, min(a.tile_rows, count - done)};
    }
    for (int tile = used.y + e; tile < a.tile_count; tile += kRouteThreads) a.tiles[tile] = {};
  }
  __syncthreads();
  for (int pair = begin + threadIdx.x; pair < min(begin + each, pairs); pair += kRouteThreads) {
    const unsigned expert = choices[pair] - a.first;
    const int at = a.places[pair] = expert < a.held ? atomicAdd(earlier + expert, 1) : -1;
    if (at >= 0) a.sources[at] = pair / a.top;
    if (pair >= used.x) a.sources[pair] = 0;
  }
}

// A lone block goes on to place the choices, which saves a decode one launch.
template <class T, int kEach>
__global__ void __launch_bounds__(kRouteThreads) choose_kernel(const RouteArgs a) {
  __shared__ int32_t choices[kRouteWarps * kMaxTop];
  join_queue();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, index = blockIdx.x * kRouteWarps + warp;
  if (index < a.rows) {
    const int choice = choose<T, kEach>(a, index);
    if (lane < a.top) choices[warp * a.top + lane] = choice;
  }
  if (gridDim.x == 1) place(a, choices);
}

__global__ void __launch_bounds__(kRouteThreads) place_kernel(const RouteArgs a) { join_queue(), place(a, a.choices); }

void route(const Queue& queue, const RouteArgs& a) {
  const int blocks = divide_up(a.rows, kRouteWarps);
  with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    a.experts <= 128 ? launch<choose_kernel<T, 4>>(queue, blocks, kRouteThreads, a)
                     : launch<choose_kernel<T, kMaxExperts / 32>>(queue, blocks, kRouteThreads, a);
  });
  if (blocks > 1)
    launch<place_kernel>(queue, min(kMostPlacers, divide_up(a.rows * a.top, kChoicesEach)), kRouteThreads, a);
}

template <class P>
__global__ void __launch_bounds__(kSumThreads) sum_experts_kernel(const ExpertSumArgs a) {
  constexpr int kAtOnce = 8;
  join_queue();
  const int64_t index = blockIdx.x;
  const int packs = a.size / P::kSize, column = blockIdx.y * kSumThreads + threadIdx.x;
  if (column >= packs) return;
  const P onto = a.onto.data ? packed_row<P>(a.onto, index)[column] : P{};
  float sums[P::kSize] = {};
  for (int first = 0; first < a.top; first += kAtOnce) {
    int places[kAtOnce];
    float weights[kAtOnce];
    P results[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      places[k] = first + k < a.top ? a.places[index * a.top + first + k] : -1;
      weights[k] = first + k < a.top ? a.weights[index * a.top + first + k] : 0;
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) results[k] = places[k] >= 0 ? packed_row<P>(a.results, places[k])[column] : P{};
#pragma unroll
    for (int i = 0; i < kAtOnce * P::kSize; ++i) {
      sums[i % P::kSize] += weights[i / P::kSize] * results[i / P::kSize][i % P::kSize];
    }
  }
  static_cast<P*>(a.out)[index * packs + column] = P::of([&](int i) { return sums[i] + onto[i]; });
}

void sum_experts(const Queue& queue, const ExpertSumArgs& a) {
  with_pack(a.dtype, Alignment(a.dtype).holds(a.results, a.onto, a.size), [&](auto pack) {
    using P = decltype(pack);
    launch<sum_experts_kernel<P>>(queue, dim3(a.rows, divide_up(a.size / P::kSize, kSumThreads)), kSumThreads, a);
  });
}

}  // namespace pinion::cuda
