// RoPE on adjacent pairs, and rounding in groups. A thread takes a pair.
#include "cuda/launch.cuh"
#include "cuda/sparse/kernels.h"

namespace pinion::cuda {

constexpr int kRotationThreads = 256;
constexpr uint32_t kExponent = 0x7f800000;

__device__ inline float to_float(float x, int mantissa_bits, float least_normal, float largest) {
  const float step = fmaxf(__uint_as_float(__float_as_uint(x) & kExponent), least_normal) / (1 << mantissa_bits);
  const float rounded = rintf(x / step) * step;
  return fabsf(rounded) > largest ? copysignf(largest, x) : rounded;  // Unlike fminf, this keeps a NaN.
}

__device__ inline float to_e4m3(float x) { return to_float(x, 3, 0x1p-6f, 448); }
__device__ inline float to_e2m1(float x) { return to_float(x, 1, 1, 6); }

__device__ inline float scale_for(float peak, Rounding rounding) {
  if (rounding == Rounding::Nvfp4) return fmaxf(to_e4m3(peak / 6), 0x1p-9f);
  const float least = rounding == Rounding::Fp8 ? fmaxf(peak, 1e-4f) * (1.f / 448) : fmaxf(peak * (1.f / 6), 0x1p-126f);
  return __uint_as_float((__float_as_uint(least) + (1 << 23) - 1) & kExponent);
}

// Without rounding, only the pairs that turn are touched.
__host__ __device__ inline int touched_pairs(const RotationArgs& a) {
  return a.rounding == Rounding::None ? a.pairs : a.size / 2;
}

template <class T>
__global__ void rotation_kernel(const RotationArgs a) {
  using Pair = Pack<T, 2>;
  const int touched = touched_pairs(a), job = blockIdx.y * kRotationThreads + threadIdx.x;
  const int head = job / touched, from_end = touched - job % touched;
  Pair* const place = packed_row<Pair>(a.x, blockIdx.x) + (head + 1) * (a.size / 2) - from_end;
  join_queue();
  Pair pair = head < a.heads ? *place : Pair{};  // Spare threads stay for the shuffles.
  if (from_end <= a.pairs) {
    const float2 turn = reinterpret_cast<const float2*>(a.turns)[int64_t{a.pairs} * (blockIdx.x + 1) - from_end];
    const float x = pair[0], y = pair[1], cos = turn.x, sin = a.undo ? -turn.y : turn.y;
    pair = Pair::of([&](int i) { return i == 0 ? x * cos - y * sin : y * cos + x * sin; });
  }
  if (a.rounding != Rounding::None) {
    float peak = fmaxf(fabsf(pair[0]), fabsf(pair[1]));
    for (int step = a.rounding == Rounding::Nvfp4 ? 4 : 8; step > 0; step /= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, step));
    }
    const float scale = scale_for(peak, a.rounding);
    pair = Pair::of([&](int i) {
      return scale * (a.rounding == Rounding::Fp8 ? to_e4m3(pair[i] / scale) : to_e2m1(pair[i] / scale));
    });
  }
  if (head < a.heads) *place = pair;
}

void rotate_and_round(const Queue& queue, const RotationArgs& a) {
  with_16_bit_type(a.dtype, [&](auto type) {
    const dim3 grid(a.rows, divide_up(a.heads * touched_pairs(a), kRotationThreads));
    launch<rotation_kernel<decltype(type)>>(queue, grid, kRotationThreads, a);
  });
}

}  // namespace pinion::cuda
