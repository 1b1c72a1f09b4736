// The vector type that the CPU kernels are written over.
//
// Each isa_*.cpp file compiles all of this into a namespace of its own. Call no inline function from
// outside that namespace, the standard library's included: the linker keeps one copy of each, and it
// could be the one built with AVX-512.
#pragma once

#include <utility>

#include "cpu/runtime.h"

// Unrolls a loop early enough for the arrays that it indexes to be kept in registers.
#define PINION_UNROLL _Pragma("GCC unroll 24")
#define PINION_ROLLED _Pragma("GCC unroll 1")
// Integer sums may be reordered, and a compiler that does so across a tile runs out of registers.
#ifdef __x86_64__
#define PINION_IN_REGISTER(x) asm("" : "+v"(x))
#elif defined(__aarch64__)
#define PINION_IN_REGISTER(x) asm("" : "+w"(x))
#else
#define PINION_IN_REGISTER(x) (void)x
#endif

namespace pinion::cpu::PINION_ISA {

constexpr int kLanes = PINION_LANES;
constexpr int kRegisters = PINION_REGISTERS;
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));

// What each instruction set defines.
inline Vec fma(Vec a, Vec b, Vec c);
inline Vec from_bfloat(Shorts x);
inline Vec from_half(Shorts x);
inline Shorts to_half(Vec x);
inline Bytes low_bytes(Words x);

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}

inline int divide_up(int a, int b) { return (a + b - 1) / b; }
inline int round_up(int a, int b) { return divide_up(a, b) * b; }
// Where the `index`th of even parts starts.
inline int cut(int total, int index, int parts) { return int64_t{total} * index / parts; }

inline Vec splat(float x) { return x - Vec{}; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Joins all lanes, half with half.
template <class V, class Join>
auto across(V x, const Join& join) {
  if constexpr (sizeof x == 2 * sizeof x[0]) {
    return join(x[0], x[1]);
  } else {
    typedef decltype(+x[0]) Part __attribute__((vector_size(sizeof x / 2)));
    Part halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return across(join(halves[0], halves[1]), join);
  }
}

inline Quad fold(Vec x) {
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return quads[0];
}

inline float sum(Vec x) {
  const Quad q = fold(x);
  return (q[0] + q[2]) + (q[1] + q[3]);
}

#ifdef PINION_NEON
// One instruction each, where a comparison and a choice are two. A NaN on either side wins.
inline Vec min(Vec a, Vec b) { return vminq_f32(a, b); }
inline Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }

inline Quad sum_each(const Vec (&x)[4]) { return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])); }
inline float largest(Vec x) { return vmaxvq_f32(x); }
#else
inline Quad sum_each(const Vec (&x)[4]) {
  const auto pair = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]}; };
  return pair(pair(fold(x[0]), fold(x[2])), pair(fold(x[1]), fold(x[3])));
}

inline float largest(Vec x) {
  return across(x, [](auto a, auto b) { return max(a, b); });
}
#endif

// Within each four lanes, the lower or upper two of `a` and of `b`, in turn.
template <int kHalf, int... kLane>
Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kLane / 4 * 4 + 2 * kHalf + kLane % 4 / 2 + kLane % 2 * kLanes)...);
}

// The even or odd fours of lanes, of `a` and then of `b`.
template <int kOdd, int... kLane>
Vec unzip_quads(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kLane / 4 * 8 + 4 * kOdd + kLane % 4)...);
}

// Transposes each square of four by four, and then the square of those.
__attribute__((always_inline)) inline void transpose(Vec (&x)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  PINION_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec a = zip<0>(x[i], x[i + 2], lanes), b = zip<1>(x[i], x[i + 2], lanes);
    const Vec c = zip<0>(x[i + 1], x[i + 3], lanes), d = zip<1>(x[i + 1], x[i + 3], lanes);
    x[i] = zip<0>(a, c, lanes), x[i + 1] = zip<1>(a, c, lanes), x[i + 2] = zip<0>(b, d, lanes),
    x[i + 3] = zip<1>(b, d, lanes);
  }
  PINION_UNROLL for (int width = 4; width < kLanes; width *= 2) {
    Vec next[kLanes];
    PINION_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      const Vec a = x[i / 4 * 8 + i % 4], b = x[(i / 4 * 8 + i % 4 + 4) % kLanes];
      next[i] = unzip_quads<0>(a, b, lanes), next[i + kLanes / 2] = unzip_quads<1>(a, b, lanes);
    }
    PINION_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = next[i];
  }
}

// Loads and stores touch the first `count` lanes; the others load as zero.
template <class V, class T>
V load_bits(const T* from, int count) {
  V bits{};
  __builtin_memcpy(&bits, from, count * sizeof(T));
  return bits;
}

template <class V, class T>
void store_bits(T* to, V bits, int count) {
  __builtin_memcpy(to, &bits, count * sizeof(T));
}

inline Vec load(const float* from, int count = kLanes) { return load_bits<Vec>(from, count); }
inline Vec load(const Half* from, int count = kLanes) { return from_half(load_bits<Shorts>(from, count)); }
inline Vec load(const BFloat* from, int count = kLanes) { return from_bfloat(load_bits<Shorts>(from, count)); }
// Never NaN: that code is not written, and would be read as 480.
inline Vec load(const Fp8* from, int count = kLanes) {
  const Shorts codes = __builtin_convertvector(load_bits<Bytes>(from, count), Shorts);
  return from_half((codes + (codes & 128)) << 7) * 256;
}

inline void store(float* to, Vec x, int count = kLanes) { store_bits(to, x, count); }
inline void store(Half* to, Vec x, int count = kLanes) { store_bits(to, to_half(x), count); }
inline void store(BFloat* to, Vec x, int count = kLanes) {
  const Words bits = (Words)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(to, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Shorts), count);
}
// To the nearest, or to the even one of two. What is too large, and NaN, saturates.
inline void store(Fp8* to, Vec x, int count = kLanes) {
  const Words bits = min((Words)x & 0x7fffffff, (Words)splat(kLargestFp8));
  const Words normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Words subnormal = (Words)((Vec)bits + 0x1p14f) & 15;  // The last place of 2^14 is worth the least code.
  store_bits(to, low_bytes(((Vec)bits < 0x1p-6f ? subnormal : normal) | ((Words)x >> 24 & 128)), count);
}

// Calls `body(index, count)` over `size` elements. Flattening makes `count` a constant for whole vectors.
template <class Body>
__attribute__((always_inline, flatten)) inline void for_vectors(int size, const Body& body) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

template <class From, class To>
void convert(const From* from, To* to, int size) {
  for_vectors(size, [=](int i, int n) { store(to + i, load(from + i, n), n); });
}

template <class... Rest>
Vec polynomial(Vec x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

// Exactly 0 below -87, so that masked keys weigh nothing; saturates above 88.
inline Vec exp(Vec x) {
  constexpr float kRound = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Vec bounded = max(splat(-87.f), min(splat(88.f), x));
  const Vec shifted = fma(bounded, splat(1.44269504f), splat(kRound)), n = shifted - kRound;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));  // ln 2 in two parts.
  const Vec series = polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return x < -87.f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

inline Vec tanh(Vec x) {
  const Vec square = x * x;
  // The second form cancels near zero.
  const Vec series = x * polynomial(square, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return square < 0.09f ? series : 1.f - 2.f / (exp(x + x) + 1.f);
}

template <class T>
T* row(const Rows& rows, int64_t index) {
  return static_cast<T*>(rows.data) + index * rows.stride;
}

inline int size_of(DType dtype) { return dtype == DType::Float32 ? 4 : 2; }

template <class Body>
void with_type(DType dtype, const Body& body) {
  dtype == DType::Float32 ? body(float{}) : dtype == DType::Float16 ? body(Half{}) : body(BFloat{});
}

template <class Task>
void parallel(int64_t count, int64_t cost, const Task& task) {
  run_tasks(count, cost, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

}  // namespace pinion::cpu::PINION_ISA
