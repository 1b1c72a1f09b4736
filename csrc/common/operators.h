// The operators' front ends, shared by both libraries. Their schemas are in cpu/*.cpp.
//
// `Device` is built from a call's first tensor and has a `run` for each kind of arguments. It is never
// handed an empty job.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cmath>
#include <vector>

#include "common/checks.h"
#include "common/low_rank.h"

namespace pinion {

using OptionalTensor = std::optional<Tensor>;

template <class Device>
void paged_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& block_table,
                     const Tensor& query_start, const Tensor& seq_lens, int64_t num_decodes, int64_t max_query_len,
                     double scale, int64_t window, double soft_cap, const OptionalTensor& sinks,
                     const OptionalTensor& prefixes, const OptionalTensor& coding, bool invariant, const Tensor& out) {
  const Checker check("paged_attention", q);
  AttentionArgs a{};
  a.dtype = check.dtype();
  a.q = check.rows("q", q, {kAny, kAny, kAny});
  a.tokens = q.size(0), a.heads = q.size(1), a.head_size = q.size(2);
  a.out = check.rows("out", out, {a.tokens, a.heads, a.head_size});
  a.cache = check.cache(k_cache, v_cache, coding, kAny, a.head_size);
  a.kv_heads = k_cache.size(2);
  a.block_table = check.indices("block_table", block_table, {kAny, kAny}, 1);
  a.seqs = block_table.size(0), a.max_blocks = block_table.size(1), a.table_stride = block_table.stride(0);
  a.query_start = check.indices("query_start", query_start, {a.seqs + 1});
  a.seq_lens = check.indices("seq_lens", seq_lens, {a.seqs});
  if (sinks) a.sinks = static_cast<const float*>(check.data("sinks", *sinks, {a.heads}, ScalarType::Float, 0));
  if (prefixes) {
    a.prefixes.lines = check.indices("prefixes", *prefixes, {kPrefixLines, kAny});
    a.prefixes.size = prefixes->size(1);
    check.require(a.prefixes.size > num_decodes, "the lines of prefixes must be longer than num_decodes");
    check.require(window == 0, "prefixes cannot be shared under a window");
    check.require(!invariant, "invariant attention cannot share prefixes");
  }

  constexpr int64_t kLongest = kNoWindow;
  check.require(a.head_size > 0 && a.head_size % 8 == 0 && a.head_size <= kMaxHeadSize,
                "the head size must be a multiple of 8 up to ", kMaxHeadSize, ", not ", a.head_size);
  check.require(a.heads <= kMaxHeads, "there may be at most ", kMaxHeads, " heads, not ", a.heads);
  check.require(a.heads > 0 && a.kv_heads > 0 && a.heads % a.kv_heads == 0, "the ", a.heads,
                " query heads must be a multiple of the ", a.kv_heads, " KV heads");
  check.require(int64_t{a.tokens} * a.heads <= kLongest && int64_t{a.max_blocks} << a.cache.block_shift <= kLongest,
                "the batch is too large: tokens times heads, and the longest sequence, must stay under 2^30");
  check.require(num_decodes >= 0 && num_decodes <= a.seqs && num_decodes <= a.tokens, "num_decodes is ", num_decodes,
                " for ", a.seqs, " sequences and ", a.tokens, " tokens");
  check.require(max_query_len >= (num_decodes < a.seqs ? 1 : 0), "max_query_len must be positive, not ", max_query_len);
  check.require(window >= 0, "window must be positive, or 0 for none, not ", window);
  a.num_decodes = num_decodes;
  a.max_query_len = std::min<int64_t>(max_query_len, a.tokens);
  a.window = window == 0 ? kLongest : std::min(window, kLongest);
  a.scale = scale, a.soft_cap = soft_cap, a.invariant = invariant;
  check.require(std::isfinite(a.scale) && a.scale > 0, "scale must be positive and finite, not ", scale);
  check.require(std::isfinite(a.soft_cap) && a.soft_cap >= 0, "soft_cap must be positive, or 0 for none, not ",
                soft_cap);
  if (a.tokens > 0 && a.seqs > 0) Device(q).run(a);
}

inline void add_rotation(RopeCacheArgs& a, const Checker& check, const char* name, const Tensor& q,
                         const Tensor& positions, const Tensor& cos_sin) {
  a.dtype = check.dtype();
  a.q = check.rows(name, q, {kAny, kAny, kAny});
  a.tokens = q.size(0), a.heads = q.size(1), a.head_size = q.size(2);
  check.require(a.head_size % 2 == 0, "the head size must be even, not ", a.head_size);
  a.positions = check.indices("positions", positions, {a.tokens});
  a.cos_sin = static_cast<const float*>(check.data("cos_sin", cos_sin, {kAny, a.head_size}, ScalarType::Float, 0));
  a.max_positions = cos_sin.size(0);
  check.require(a.max_positions > 0, "cos_sin has no rows");
}

inline void add_write(RopeCacheArgs& a, const Checker& check, const Tensor& k, const Tensor& v, const Tensor& k_cache,
                      const Tensor& v_cache, const Tensor& slots, const OptionalTensor& coding) {
  a.dtype = check.dtype();
  a.k = check.rows("k", k, {a.tokens, kAny, a.head_size});
  a.tokens = k.size(0), a.kv_heads = k.size(1), a.head_size = k.size(2);
  a.v = check.rows("v", v, {a.tokens, a.kv_heads, a.head_size});
  a.cache = check.cache(k_cache, v_cache, coding, a.kv_heads, a.head_size);
  a.slots = check.indices("slots", slots, {a.tokens});
}

template <class Device>
void rope(const Tensor& x, const Tensor& positions, const Tensor& cos_sin) {
  RopeCacheArgs a{};
  add_rotation(a, Checker("rope", x), "x", x, positions, cos_sin);
  if (x.numel() > 0) Device(x).run(a);
}

template <class Device>
void write_kv(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
              const OptionalTensor& coding) {
  RopeCacheArgs a{};
  a.tokens = a.head_size = kAny;
  add_write(a, Checker("write_kv", k), k, v, k_cache, v_cache, slots, coding);
  if (k.numel() > 0) Device(k).run(a);
}

template <class Device>
void rope_write_kv(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& positions, const Tensor& cos_sin,
                   const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots, const OptionalTensor& coding,
                   const OptionalTensor& q_norm, const OptionalTensor& k_norm, double eps, double offset) {
  const Checker check("rope_write_kv", q);
  RopeCacheArgs a{};
  add_rotation(a, check, "q", q, positions, cos_sin);
  add_write(a, check, k, v, k_cache, v_cache, slots, coding);
  a.q_norm = check.optional_vector("q_norm", q_norm, a.head_size);
  a.k_norm = check.optional_vector("k_norm", k_norm, a.head_size);
  const bool can_norm = q_norm && k_norm && q.is_cuda() && a.head_size >= 64 && 256 % a.head_size == 0;
  check.require(can_norm || !(q_norm || k_norm), "norms come as a pair, for heads of 64, 128 or 256, and only on CUDA");
  a.eps = eps, a.offset = offset;
  if (q.numel() + k.numel() > 0) Device(q).run(a);
}

template <class Device>
void copy_blocks(const Tensor& pool, const Tensor& pairs) {
  const Checker check("copy_blocks", pool);
  CopyArgs a{};
  a.pool = static_cast<char*>(check.data("pool", pool, {kAny, kAny, kAny}, pool.scalar_type(), 2));
  a.pairs = check.indices("pairs", pairs, {kAny, 2});
  const int64_t bytes = pool.element_size();
  a.slab_stride = pool.stride(0) * bytes, a.block_stride = pool.stride(1) * bytes, a.block_bytes = pool.size(2) * bytes;
  a.slabs = pool.size(0), a.blocks = pool.size(1), a.count = pairs.size(0);
  if (a.count > 0 && a.slabs > 0 && a.block_bytes > 0) Device(pool).run(a);
}

template <class Device>
Tensor norm(const char* op, const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
            double offset, const OptionalTensor& residual, const OptionalTensor& first, bool subtract_mean) {
  const Checker check(op, x);
  const bool has_heads = x.dim() == 3;
  NormArgs a{};
  a.dtype = check.dtype();
  a.x = has_heads ? check.rows("x", x, {kAny, kAny, kAny}) : check.rows("x", x, {kAny, kAny});
  a.tokens = x.size(0), a.heads = has_heads ? x.size(1) : 1, a.size = x.size(x.dim() - 1);
  if (residual) {
    a.residual = has_heads ? check.rows("residual", *residual, {a.tokens, a.heads, a.size})
                           : check.rows("residual", *residual, {a.tokens, a.size});
  }
  a.weight = check.optional_vector("weight", weight, a.size);
  a.bias = check.optional_vector("bias", bias, a.size);
  a.first = check.optional_vector("first", first, a.size);
  check.require(residual || !first, "first is for what joins a residual, so it needs one");
  check.require(int64_t{a.tokens} * a.heads <= INT_MAX / 2, "x is too large: it must have under 2^30 rows");
  check.require(eps >= 0, "eps must not be negative, but is ", eps);
  check.require(weight || offset == 0, "offset is added to weight, so it needs one");
  a.eps = eps, a.offset = offset, a.subtract_mean = subtract_mean;
  Tensor out = allocate(x, x.sizes());
  a.out = out.data_ptr();
  if (x.numel() > 0) Device(x).run(a);
  return out;
}

template <class Device>
Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, double offset,
                const OptionalTensor& residual, const OptionalTensor& first) {
  return norm<Device>("rms_norm", x, weight, std::nullopt, eps, offset, residual, first, false);
}

template <class Device>
Tensor layer_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  const OptionalTensor& residual) {
  return norm<Device>("layer_norm", x, weight, bias, eps, 0, residual, std::nullopt, true);
}

template <class Device>
Tensor gated_activation(const Tensor& x, int64_t kind) {
  const Checker check("gated_activation", x);
  ActivationArgs a{};
  a.dtype = check.dtype();
  a.x = check.rows("x", x, {kAny, kAny});
  check.require(x.size(1) % 2 == 0, "x must have an even number of columns, not ", x.size(1));
  check.require(kind >= 0 && kind <= static_cast<int>(Activation::GeluTanh), "there is no activation number ", kind);
  a.kind = static_cast<Activation>(kind);
  a.tokens = x.size(0), a.size = x.size(1) / 2;
  Tensor out = allocate(x, {a.tokens, a.size});
  a.out = out.data_ptr();
  if (x.numel() > 0) Device(x).run(a);
  return out;
}

template <class Args>
Args over_logits(const Checker& check, const Tensor& logits) {
  Args a{};
  a.logits = check.rows("logits", logits, {kAny, kAny});
  a.rows = logits.size(0), a.size = logits.size(1);
  check.require(a.size > 0, "logits has no columns");
  return a;
}

template <class Device>
Tensor sample(const Tensor& logits, const OptionalTensor& settings) {
  const Checker check("sample", logits);
  auto a = over_logits<SampleArgs>(check, logits);
  a.dtype = check.dtype();
  if (settings) a.settings = check.records<Sampling>("settings", *settings, a.rows);
  Tensor out = allocate(logits, {a.rows}, aoti_torch_dtype_int32());
  a.out = static_cast<int32_t*>(out.data_ptr());
  if (a.rows > 0) Device(logits).run(a);
  return out;
}

template <class Device>
void penalise(const Tensor& logits, const Tensor& counts, const Tensor& penalties) {
  const Checker check("penalise", logits);
  auto a = over_logits<PenaltyArgs>(check, logits);
  check.require(check.dtype() == DType::Float32, "logits must be float32");
  a.counts = check.indices("counts", counts, {kAny, a.size});
  a.slots = counts.size(0);
  a.penalties = check.records<Penalties>("penalties", penalties, a.rows);
  if (a.rows > 0) Device(logits).run(a);
}

template <class Device>
void score(const Tensor& logits, const Tensor& tokens, const Tensor& logprobs, const Tensor& places) {
  const Checker check("score", logits);
  auto a = over_logits<ScoreArgs>(check, logits);
  a.dtype = check.dtype();
  a.tokens = check.indices("tokens", tokens, {a.rows});
  a.logprobs = static_cast<float*>(check.data("logprobs", logprobs, {a.rows, kAny}, ScalarType::Float, 0));
  a.top = logprobs.size(1) - 1;
  a.places = static_cast<int32_t*>(check.data("places", places, {a.rows, a.top + 1}, ScalarType::Int, 0));
  check.require(a.top >= 0 && a.top <= a.size, "top must be from 0 to the ", a.size, " columns of logits, not ", a.top);
  if (a.rows > 0) Device(logits).run(a);
}

template <class Device>
void low_rank(const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& ranks, const Tensor& slots,
              std::vector<int64_t> sizes, bool invariant, const Tensor& y) {
  const Checker check("low_rank", x);
  check.require(!sizes.empty() && sizes.size() <= kMaxParts, "there must be from 1 to ", kMaxParts, " sizes");
  LowRankArgs a{};
  a.dtype = check.dtype();
  a.x = check.rows("x", x, {kAny, kAny});
  a.rows = x.size(0), a.inputs = x.size(1), a.parts = sizes.size(), a.invariant = invariant;
  for (int part = 0; part < a.parts; ++part) {
    check.require(sizes[part] >= 0 && sizes[part] <= INT_MAX / 2 - a.bounds[part], "there is no size ", sizes[part]);
    a.bounds[part + 1] = a.bounds[part] + sizes[part];
  }
  a.y = check.rows("y", y, {a.rows, a.bounds[a.parts]});
  a.down = check.rows("down", down, {kAny, a.parts, kAny, a.inputs});
  a.slots = down.size(0), a.max_rank = down.size(2);
  check.require(a.max_rank <= kMaxRank, "the rank may be at most ", kMaxRank, ", not ", a.max_rank);
  a.up.data = check.data("up", up, {a.slots, a.max_rank, a.bounds[a.parts]}, x.scalar_type(), 2);
  a.up.stride = up.stride(0), a.up_stride = up.stride(1);
  a.ranks = {check.data("ranks", ranks, {a.slots, a.parts}, ScalarType::Int, 1), ranks.stride(0)};
  a.row_slots = check.indices("slots", slots, {a.rows});
  if (y.numel() > 0 && down.numel() > 0) Device(x).run(a);
}

template <class Device, class Library>
void register_operators(Library& library) {
  library.impl("paged_attention", TORCH_BOX(&paged_attention<Device>));
  library.impl("rope", TORCH_BOX(&rope<Device>));
  library.impl("write_kv", TORCH_BOX(&write_kv<Device>));
  library.impl("rope_write_kv", TORCH_BOX(&rope_write_kv<Device>));
  library.impl("copy_blocks", TORCH_BOX(&copy_blocks<Device>));
  library.impl("rms_norm", TORCH_BOX(&rms_norm<Device>));
  library.impl("layer_norm", TORCH_BOX(&layer_norm<Device>));
  library.impl("gated_activation", TORCH_BOX(&gated_activation<Device>));
  library.impl("sample", TORCH_BOX(&sample<Device>));
  library.impl("penalise", TORCH_BOX(&penalise<Device>));
  library.impl("score", TORCH_BOX(&score<Device>));
  library.impl("low_rank", TORCH_BOX(&low_rank<Device>));
}

}  // namespace pinion
