// Paged attention with an online softmax.
//
// The query heads that share a KV head are laid out as rows, token by token, and one task takes a tile of
// rows through the keys. A full tile has one row in each vector lane, so it needs neither transposed keys nor
// sums across lanes. A decode has too few rows for that. It transposes its keys to have one in each lane, and then has
// the head dimension in the lanes for the values.
//
// Both add in one order, over tiles of keys that start at fixed positions, and a key that a query must not see adds
// exactly nothing. So a query's result has the same bits whatever else is in its step.
#pragma once

#include "cpu/vec.h"

namespace pinion::cpu::PINION_ISA {

// 4 x 3 accumulators, 3 operands and a broadcast fill the 16 registers of AVX2. The 32 of NEON take 4 x 5.
constexpr int kUnroll = 4;
constexpr int kTileVectors = kLanes == 4 && kRegisters == 32 ? 5 : 3;
constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kTileKeys = 32;
constexpr int kDecodeRows = 16;

using Column = Vec[kTileVectors];

// The cache holds C. If that is FP8, its keys' scales go into the queries, and its values' into the results.
template <class T, class C>
class AttentionTile {
 public:
  AttentionTile(const AttentionArgs& a, int seq, int kv_head, int first_row, int rows)
      : a_(a),
        table_(a.block_table + seq * a.table_stride),
        group_(a.heads / a.kv_heads),
        kv_head_(kv_head),
        first_row_(first_row),
        rows_(rows),
        first_token_(a.query_start[seq]),
        context_(a.seq_lens[seq] - (a.query_start[seq + 1] - first_token_)),
        pitch_((a.head_size + kLanes - 1) / kLanes * kLanes) {}

  void write_zeros() const {
    for (int r = 0; r < rows_; ++r) __builtin_memset(head(a_.out, r), 0, a_.head_size * sizeof(T));
  }

  // For one token, whose rows may run on into those of the next KV heads.
  void attend_decode() {
    int offsets[kDecodeRows];
    for (int r = 0; r < rows_; ++r) offsets[r] = (first_row_ + r) / group_ * a_.head_size;
    const int width = offsets[rows_ - 1] + a_.head_size;
    const int share = (width + rows_ * kLine - 1) / (rows_ * kLine) * kLine;  // What each row fetches ahead.
    const T* const queries = head(a_.q, 0);
    T* const results = head(a_.out, 0);
    float* const q = staged_;
    Vec out[kDecodeRows][kMaxHeadSize / kLanes], weights[kDecodeRows][kTileKeys / kLanes];
    float peaks[kDecodeRows], totals[kDecodeRows];
    for (int r = 0; r < rows_; ++r) {
      const T* query = queries + r * a_.head_size;
      for_vectors(a_.head_size, [&](int i, int n) {
        store(q + r * pitch_ + i, scaled(load(query + i, n) * a_.scale, kKeyScales, offsets[r] + i, n));
        out[r][i / kLanes] = Vec{};
      });
      totals[r] = 0, peaks[r] = -__FLT_MAX__;
    }
    const int end = position(0) + 1;
    const C *keys[kTileKeys], *values[kTileKeys];
    locate(a_.cache.keys, tiles_start(), end, keys);
    for (int j = 0; j < kTileKeys / kUnroll; ++j) prefetch(keys + j, kTileKeys / kUnroll, 0, width);
    for (int key = tiles_start(); key < end; key += kTileKeys) {
      const int count = min(kTileKeys, end - key), steps = (count + kUnroll - 1) / kUnroll;
      locate(a_.cache.values, key, end, values);
      __builtin_memset(weights, 0, rows_ * sizeof weights[0]);
      for (int v = 0; v * kLanes < count; ++v) {
        for (int r = 0, sharers; r < rows_; r += sharers) {
          sharers = min(group_ - (r ? 0 : first_row_), rows_ - r);
          for_vectors(a_.head_size, [&](int i, int n) {
            // The values of these keys, a few rows of each line at a time.
            const int column = offsets[r] + i, line = column / kLine * kLine;
            constexpr int kEach = kLanes * kLanes > kLine ? kLanes * kLanes / kLine : 1;
            const C* const* ahead = values + v * kLanes + column % kLine / kLanes * kEach % kLanes;
            for (int j = 0; j < kEach; ++j) __builtin_prefetch(ahead[j] + line);
            add_scores(q + r * pitch_ + i, sharers, keys + v * kLanes, column, n, weights + r, v);
          });
        }
      }
      for (int r = 0; r < rows_; ++r) {
        const float decay = softmax_across(weights[r], key, peaks[r], totals[r]);
        for (int i = 0; i < pitch_ / kLanes; ++i) out[r][i] *= decay;
      }
      locate(a_.cache.keys, key + kTileKeys, end, keys);
      for (int j = 0; j < count; j += kUnroll) {
        for (int r = 0; r < rows_; ++r) {
          prefetch(keys + j / kUnroll, steps, r * share, min(r * share + share, width));
          add_values(reinterpret_cast<const float*>(weights[r]) + j, values + j, offsets[r], out[r]);
        }
      }
    }
    for (int r = 0; r < rows_; ++r) {
      T* result = results + r * a_.head_size;
      const float inverse = 1 / with_sink(totals[r], peaks[r], kv_head_ * group_ + first_row_ + r);
      for_vectors(a_.head_size, [&](int i, int n) {
        store(result + i, scaled(out[r][i / kLanes] * inverse, kValueScales, offsets[r] + i, n), n);
      });
    }
  }

  void attend_prefill() {
    Column q[kMaxHeadSize], out[kMaxHeadSize], weights[kTileKeys], peaks, totals = {};
    Ints positions[kTileVectors];
    for (int r = 0; r < kTileRows; ++r) {
      const int source = min(r, rows_ - 1);  // Spare lanes repeat the last row.
      const T* query = head(a_.q, source);
      for_vectors(a_.head_size,
                  [&](int i, int n) { store(staged_ + i, scaled(load(query + i, n) * a_.scale, kKeyScales, i, n)); });
      for (int d = 0; d < a_.head_size; ++d) q[d][r / kLanes][r % kLanes] = staged_[d];
      positions[r / kLanes][r % kLanes] = position(source);
    }
    // Finite, so that a row whose window has not begun yet gets weights of 0 and not NaN.
    for (Vec& peak : peaks) peak = splat(-__FLT_MAX__);
    __builtin_memset(out, 0, a_.head_size * sizeof(Column));

    const int end = position(rows_ - 1) + 1;
    const C* cached[kTileKeys];
    locate(a_.cache.keys, tiles_start(), end, cached);
    for (int key = tiles_start(); key < end; key += kTileKeys) {
      const int keys = min(kTileKeys, end - key);
      stage(cached);
      locate(a_.cache.values, key, end, cached);
      for (int j = 0; j < keys; j += kUnroll) {
        prefetch(cached + j, 1, 0, a_.head_size);
        multiply(staged_ + j * pitch_, pitch_, 1, q, a_.head_size, nullptr, weights + j);
      }
      const bool edge = key + keys - 1 > position(0) || key <= end - 1 - a_.window;
      Column decay;
      for (int v = 0; v < kTileVectors; ++v) {
        Vec peak = peaks[v];
        for (int j = 0; j < keys; ++j) {
          Vec score = cap(weights[j][v]);
          if (edge) score = masked(score, positions[v] - (key + j));
          weights[j][v] = score, peak = max(peak, score);
        }
        Vec total{};
        for (int j = 0; j < keys; ++j) total += weights[j][v] = exp(weights[j][v] - peak);
        decay[v] = exp(peaks[v] - peak);
        peaks[v] = peak, totals[v] = fma(totals[v], decay[v], total);
      }
      stage(cached);
      locate(a_.cache.keys, key + kTileKeys, end, cached);
      int fetched = 0;
      for (int d = 0; d < a_.head_size; d += kUnroll) {
        for (; fetched * a_.head_size <= d * kTileKeys; fetched += kUnroll) {
          prefetch(cached + fetched, 1, 0, a_.head_size);
        }
        multiply(staged_ + d, 1, pitch_, weights, keys, decay, out + d);
      }
    }

    for (int r = 0; r < rows_; ++r) {
      T* result = head(a_.out, r);
      const int v = r / kLanes, lane = r % kLanes, index = kv_head_ * group_ + (first_row_ + r) % group_;
      const float inverse = 1 / with_sink(totals[v][lane], peaks[v][lane], index);
      for (int d = 0; d < a_.head_size; ++d) staged_[d] = out[d][v][lane];
      for_vectors(a_.head_size,
                  [&](int i, int n) { store(result + i, scaled(load(staged_ + i) * inverse, kValueScales, i, n), n); });
    }
  }

 private:
  static constexpr int kLine = kCacheLine / sizeof(C);

  int position(int r) const { return context_ + (first_row_ + r) / group_; }
  int first_key() const { return max(0, position(0) - a_.window + 1); }
  int tiles_start() const { return first_key() / kTileKeys * kTileKeys; }
  Vec masked(Vec scores, Ints distances) const {
    return (Words)distances < static_cast<uint32_t>(a_.window) ? scores : splat(-kInfinity);
  }
  Vec cap(Vec scores) const { return a_.soft_cap > 0 ? tanh(scores / a_.soft_cap) * a_.soft_cap : scores; }
  float with_sink(float total, float peak, int head) const {
    return a_.sinks ? total + __builtin_expf(a_.sinks[head] - peak) : total;
  }

  Vec scaled(Vec x, CodingLine which, int column, int count) const {
    if constexpr (sizeof(C) > 1) return x;
    const T* scales = static_cast<const T*>(a_.cache.coding) + (which * a_.kv_heads + kv_head_) * a_.head_size;
    return x * load(scales + column, count);
  }

  T* head(const Rows& rows, int r) const {
    const int index = first_row_ + r;
    return row<T>(rows, first_token_ + index / group_) + (kv_head_ * group_ + index % group_) * a_.head_size;
  }

  // The cache rows of a tile of keys. Those that no query sees are replaced by the nearest that one does.
  void locate(const Rows& cache, int first, int end, const C* (&rows)[kTileKeys]) const {
    const int shift = a_.cache.block_shift, pitch = a_.kv_heads * a_.head_size, least = first_key();
    const C* const head = row<C>(cache, 0) + kv_head_ * a_.head_size;
    for (int j = 0; j < kTileKeys; ++j) {
      const int key = max(least, min(first + j, end - 1));
      rows[j] = head + table_[key >> shift] * cache.stride + (key & ((1 << shift) - 1)) * pitch;
    }
  }

  // The hardware cannot guess the rows, so work on keys fetches their values, and work on values the next keys.
  // Taking rows that are far `apart` makes several streams, which a core reads faster than one.
  __attribute__((always_inline)) void prefetch(const C* const* rows, int apart, int begin, int end) const {
    for (int i = begin; i < end; i += kLine) {
      for (int m = 0; m < kUnroll; ++m) __builtin_prefetch(rows[m * apart] + i);
    }
  }

  // Widens the rows, and lays them at even steps.
  void stage(const C* const* rows) {
    for (int j = 0; j < kTileKeys; ++j) {
      const C* from = rows[j];
      float* to = staged_ + j * pitch_;
      for_vectors(a_.head_size, [=](int i, int n) { store(to + i, load(from + i, n)); });
    }
  }

  // c[m] = c[m] * decay + the sum over k of a[m * m_stride + k * k_stride] * b[k], for kUnroll values of m.
  static void multiply(const float* a, int m_stride, int k_stride, const Column* b, int depth, const Vec* decay,
                       Column* c) {
    Column sums[kUnroll];
    for (int m = 0; m < kUnroll; ++m) {
      for (int v = 0; v < kTileVectors; ++v) sums[m][v] = decay ? c[m][v] * decay[v] : Vec{};
    }
    int k = 0;
    do {
      for (int m = 0; m < kUnroll; ++m) {
        const Vec factor = splat(a[m * m_stride]);
        for (int v = 0; v < kTileVectors; ++v) sums[m][v] = fma(factor, b[k][v], sums[m][v]);
      }
      a += k_stride;
    } while (++k < depth);
    for (int m = 0; m < kUnroll; ++m) {
      for (int v = 0; v < kTileVectors; ++v) c[m][v] = sums[m][v];
    }
  }

  // Adds a square of kLanes keys and columns to the scores of some rows, whose queries are `pitch_` apart.
  __attribute__((always_inline)) void add_scores(const float* q, int rows, const C* const* keys, int column, int count,
                                                 Vec (*scores)[kTileKeys / kLanes], int v) const {
    Vec square[kLanes];
    PINION_UNROLL for (int j = 0; j < kLanes; ++j) square[j] = load(keys[j] + column, count);
    transpose(square);
    PINION_ROLLED for (int r = 0; r < rows; ++r, q += pitch_) {
      Vec score = scores[r][v];
      PINION_UNROLL for (int d = 0; d < kLanes; ++d) score = fma(splat(q[d]), square[d], score);
      scores[r][v] = score;
    }
  }

  // Turns one row's scores of the keys from `key` on into weights. Returns the factor by which its earlier sums shrink.
  float softmax_across(Vec* scores, int key, float& peak, float& total) const {
    Vec peaks = splat(peak);
    for (int v = 0; v < kTileKeys / kLanes; ++v) {
      scores[v] = masked(cap(scores[v]), position(0) - (key + v * kLanes + lane_numbers()));
      peaks = max(peaks, scores[v]);
    }
    const float new_peak = largest(peaks);
    const Vec decay = exp(splat(peak - new_peak));
    float added = 0;
    for (int v = 0; v < kTileKeys / kLanes; ++v) {
      scores[v] = exp(scores[v] - new_peak);
      for (int j = 0; j < kLanes; ++j) added += scores[v][j];
    }
    peak = new_peak, total = fma(splat(total), decay, splat(added))[0];
    return decay[0];
  }

  void add_values(const float* weights, const C* const* values, int offset, Vec* out) const {
    Vec factors[kUnroll];
    const C* rows[kUnroll];
    for (int m = 0; m < kUnroll; ++m) factors[m] = splat(weights[m]), rows[m] = values[m] + offset;
    for_vectors(a_.head_size, [&](int i, int n) {
      Vec total = *out;
      for (int m = 0; m < kUnroll; ++m) total = fma(factors[m], load(rows[m] + i, n), total);
      *out++ = total;
    });
  }

  const AttentionArgs& a_;
  const int32_t* const table_;
  const int group_, kv_head_, first_row_, rows_, first_token_, context_, pitch_;
  alignas(Vec) float staged_[kTileKeys * kMaxHeadSize];
};

template <class T, class C>
void attention(const AttentionArgs& a) {
  const int group = a.heads / a.kv_heads;
  // Numbering that leaves each sequence room for its tiles, and finds a tile's sequence by bisection.
  const auto first_tile = [&](int seq) { return a.query_start[seq] * group / kTileRows + seq; };
  int64_t cost = 0;
  for (int seq = 0; seq < a.seqs; ++seq) {
    cost += int64_t{a.query_start[seq + 1] - a.query_start[seq]} * min(a.seq_lens[seq], a.window);
  }
  const int tiles = first_tile(a.seqs);
  // A decode is bound by memory, where a token's KV heads lie side by side. So it is cut into as few runs of heads as
  // keep the threads level, and a KV head is read by two tasks only where there are too few to go round.
  const int threads = thread_count(), unit = int64_t{a.seqs} * a.kv_heads >= 2 * threads ? group : 1;
  const int units = a.heads / unit, runs = min(min(units, threads), divide_up(4 * threads, max(1, a.seqs)));
  const int parts = max(runs, a.kv_heads), step = kDecodeRows - kDecodeRows % min(group, kDecodeRows);
  parallel(int64_t{tiles} * parts, min(cost, int64_t{1} << 30) * a.heads * a.head_size, [&](int64_t task) {
    const int tile = tiles - 1 - task / parts, part = task % parts;  // The longest rows come first.
    int seq = 0;
    for (int end = a.seqs; end - seq > 1;) {
      const int middle = (seq + end) / 2;
      (first_tile(middle) <= tile ? seq : end) = middle;
    }
    const int queries = a.query_start[seq + 1] - a.query_start[seq], first = (tile - first_tile(seq)) * kTileRows;
    if (queries == 1 && a.seq_lens[seq] > 0) {
      if (first > 0 || part >= runs) return;
      const int end = cut(units, part + 1, runs) * unit;
      for (int head = cut(units, part, runs) * unit; head < end; head += step) {
        AttentionTile<T, C>(a, seq, head / group, head % group, min(step, end - head)).attend_decode();
      }
    } else if (part < a.kv_heads && first < queries * group) {
      AttentionTile<T, C> rows(a, seq, part, first, min(kTileRows, queries * group - first));
      a.seq_lens[seq] == 0 ? rows.write_zeros() : rows.attend_prefill();
    }
  });
}

template <class T>
void attention(const AttentionArgs& a) {
  a.cache.coding ? attention<T, Fp8>(a) : attention<T, T>(a);
}

}  // namespace pinion::cpu::PINION_ISA
