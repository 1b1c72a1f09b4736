#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

template <class T>
void rotate(const T* from, T* to, int heads, int head_size, const float* cos_sin) {
  const int half = head_size / 2;
  for (int head = 0; head < heads; ++head, from += head_size, to += head_size) {
    for_vectors(half, [=](int i, int n) {
      const Vec cos = load(cos_sin + i, n), sin = load(cos_sin + half + i, n);
      const Vec x = load(from + i, n), y = load(from + half + i, n);
      store(to + i, fma(x, cos, -(y * sin)), n);
      store(to + half + i, fma(y, cos, x * sin), n);
    });
  }
}

template <class T>
void write_fp8(const RopeCacheArgs& a, int64_t token, const float* cos_sin, Fp8* key, Fp8* value) {
  const int width = a.kv_heads * a.head_size;
  for (int start = 0; start < width; start += a.head_size) {
    T rotated[kMaxHeadSize];
    const T *k = row<T>(a.k, token) + start, *v = row<T>(a.v, token) + start;
    if (cos_sin) rotate(k, rotated, 1, a.head_size, cos_sin), k = rotated;
    const T* coding = static_cast<const T*>(a.cache.coding) + start;
    for_vectors(a.head_size, [=](int i, int n) {
      const auto line = [=](CodingLine which) { return load(coding + which * width + i, n); };
      store(key + start + i, (load(k + i, n) - line(kKeyOffsets)) / line(kKeyScales), n);
      store(value + start + i, load(v + i, n) / line(kValueScales), n);
    });
  }
}

template <class T>
void rope_cache(const RopeCacheArgs& a) {
  const int64_t width = int64_t{a.kv_heads} * a.head_size;
  parallel(a.tokens, a.tokens * (int64_t{a.heads} * a.head_size + 2 * width), [&](int64_t token) {
    const float* cos_sin = a.cos_sin ? a.cos_sin + int64_t{a.positions[token]} * a.head_size : nullptr;
    if (a.heads > 0) rotate(row<T>(a.q, token), row<T>(a.q, token), a.heads, a.head_size, cos_sin);
    if (a.kv_heads == 0 || a.slots[token] < 0) return;

    const int block = a.slots[token] >> a.cache.block_shift;
    const int64_t offset = (a.slots[token] - (block << a.cache.block_shift)) * width;
    if (a.cache.coding) {
      return write_fp8<T>(a, token, cos_sin, row<Fp8>(a.cache.keys, block) + offset,
                          row<Fp8>(a.cache.values, block) + offset);
    }
    T* key = row<T>(a.cache.keys, block) + offset;
    if (cos_sin) {
      rotate(row<T>(a.k, token), key, a.kv_heads, a.head_size, cos_sin);
    } else {
      __builtin_memmove(key, row<T>(a.k, token), width * sizeof(T));
    }
    __builtin_memmove(row<T>(a.cache.values, block) + offset, row<T>(a.v, token), width * sizeof(T));
  });
}

}  // namespace pinion::cpu::PINION_ISA
