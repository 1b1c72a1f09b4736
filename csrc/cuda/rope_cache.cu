#include "cuda/fp8.cuh"

namespace pinion::cuda {

constexpr int kRopeThreads = 128;

// A thread's job is to rotate a pack from each half of a head of q or k, or to copy a pack of k or v.
struct RopeJobs {
  int rotations, copies;

  __host__ __device__ RopeJobs(const RopeCacheArgs& a, int pack_size) {
    const int packs = a.head_size / pack_size;
    rotations = a.cos_sin ? (a.heads + a.kv_heads) * packs / 2 : 0;
    copies = (a.cos_sin ? 1 : 2) * a.kv_heads * packs;
  }
  __host__ __device__ int blocks_a_token() const { return divide_up(rotations + copies, kRopeThreads); }
};

// The `column`th pack of a token's keys or values.
template <class P>
__device__ void write_pack(const RopeCacheArgs& a, bool is_value, int slot, int column, const P& pack) {
  const Rows& cache = is_value ? a.cache.values : a.cache.keys;
  const int block = slot >> a.cache.block_shift, width = a.kv_heads * a.head_size / P::kSize;
  const int index = (slot & ((1 << a.cache.block_shift) - 1)) * width + column;
  if (!a.cache.coding) {
    packed_row<P>(cache, block)[index] = pack;
    return;
  }
  const P* lines = static_cast<const P*>(a.cache.coding) + column;
  const P scales = lines[(is_value ? kValueScales : kKeyScales) * width];
  const P offsets = is_value ? P{} : lines[kKeyOffsets * width];
  Pack<Fp8, P::kSize> codes;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) {
    codes.words[i] = Fp8(to_fp8(fmaxf(fminf((pack[i] - offsets[i]) / scales[i], kLargestFp8), -kLargestFp8)));
  }
  packed_row<decltype(codes)>(cache, block)[index] = codes;
}

// Normalises a head, of which each of `half` neighbouring threads has two packs. The order of the sum is norm.cu's.
template <class P>
__device__ void normalise(const RopeCacheArgs& a, const P* weight, int half, P& x, P& y) {
  const P first = weight[0], second = weight[half];
  float squares = 0;
  for (int i = 0; i < P::kSize; ++i) squares += x[i] * x[i];
  for (int i = 0; i < P::kSize; ++i) squares += y[i] * y[i];
  const unsigned peers = kWholeWarp >> (32 - half) << (threadIdx.x & (32 - half));
  for (int step = half / 2; step > 0; step /= 2) squares += __shfl_xor_sync(peers, squares, step);
  const float scale = rsqrtf(squares / a.head_size + a.eps);
  x = P::of([&](int i) { return x[i] * scale * (first[i] + a.offset); });
  y = P::of([&](int i) { return y[i] * scale * (second[i] + a.offset); });
}

template <class P>
__global__ void rope_cache_kernel(const RopeCacheArgs a) {
  const RopeJobs jobs(a, P::kSize);
  const int token = blockIdx.x / jobs.blocks_a_token();
  const int job = blockIdx.x % jobs.blocks_a_token() * kRopeThreads + threadIdx.x;
  const int packs = a.head_size / P::kSize, width = a.kv_heads * packs;
  join_queue();
  const int slot = a.slots ? a.slots[token] : -1;

  if (job < jobs.rotations) {
    const int half = packs / 2, head = job / half, column = job % half;
    const bool is_query = head < a.heads;
    const int offset = (is_query ? head : head - a.heads) * packs + column;
    P* from = packed_row<P>(is_query ? a.q : a.k, token) + offset;
    P x = from[0], y = from[half];
    using Angles = Pack<float, P::kSize>;
    const Angles* angles = reinterpret_cast<const Angles*>(a.cos_sin) + int64_t{a.positions[token]} * packs + column;
    const Angles cos = angles[0], sin = angles[half];
    if (a.q_norm) normalise(a, static_cast<const P*>(is_query ? a.q_norm : a.k_norm) + column, half, x, y);
    const P first = P::of([&](int i) { return x[i] * cos[i] - y[i] * sin[i]; });
    const P second = P::of([&](int i) { return y[i] * cos[i] + x[i] * sin[i]; });
    if (is_query) {
      from[0] = first, from[half] = second;
    } else if (slot >= 0) {
      write_pack(a, false, slot, offset, first), write_pack(a, false, slot, offset + half, second);
    }
  } else if (const int copy = job - jobs.rotations; copy < jobs.copies) {
    const bool is_value = copy < width;
    const int column = is_value ? copy : copy - width;
    const P pack = packed_row<P>(is_value ? a.v : a.k, token)[column];
    if (slot >= 0) write_pack(a, is_value, slot, column, pack);
  }
}

void rope_cache(const Queue& queue, const RopeCacheArgs& a) {
  const int run = a.cos_sin ? a.head_size / 2 : a.head_size;
  // The angles for a 16-byte pack of 16-bit elements take 32 bytes.
  const bool aligned = Alignment(a.dtype).holds(a.q, a.k, a.v, a.cache.keys, a.cache.values, a.cache.coding, run) &&
                       Alignment(a.dtype).holds(a.q_norm, a.k_norm) && reinterpret_cast<uintptr_t>(a.cos_sin) % 32 == 0;
  if (a.q_norm && !aligned) check(cudaErrorMisalignedAddress);  // A head would not fit in one warp.
  with_pack(a.dtype, aligned, [&](auto pack) {
    using P = decltype(pack);
    launch<rope_cache_kernel<P>>(queue, a.tokens * RopeJobs(a, P::kSize).blocks_a_token(), kRopeThreads, a);
  });
}

}  // namespace pinion::cuda
