// The front ends of the operators for experts, shared by both libraries as in operators.h.
#pragma once

#include "common/experts.h"
#include "common/operators.h"

namespace pinion {

inline ExpertTile* expert_tiles(const Checker& check, const Tensor& tiles) {
  void* const data = check.data("tiles", tiles, {kAny, 4}, ScalarType::Int, 0);
  check.require(reinterpret_cast<uintptr_t>(data) % sizeof(ExpertTile) == 0, "tiles must begin on a 16-byte boundary");
  return static_cast<ExpertTile*>(data);
}

template <class Device>
void route(const Tensor& logits, const OptionalTensor& bias, const OptionalTensor& scales, int64_t scores,
           bool normalise, double multiplier, int64_t first, int64_t held, int64_t tile_rows, const Tensor& choices,
           const Tensor& weights, const Tensor& places, const Tensor& sources, const Tensor& tiles) {
  const Checker check("route", logits);
  const auto ints = [&](const char* name, const Tensor& tensor, Shape shape) {
    return static_cast<int32_t*>(check.data(name, tensor, shape, ScalarType::Int, 0));
  };
  RouteArgs a{check.dtype(), static_cast<Scores>(scores)};
  check.require(scores >= 0 && scores <= static_cast<int>(Scores::SqrtSoftplus), "there are no scores number ", scores);
  a.logits = check.rows("logits", logits, {kAny, kAny});
  a.rows = logits.size(0), a.experts = logits.size(1);
  check.require(a.experts <= kMaxExperts, "there may be at most ", kMaxExperts, " experts, not ", a.experts);
  if (bias) a.bias = check.floats("bias", *bias, {a.experts});
  if (scales) a.scales = check.floats("scales", *scales, {a.experts});
  a.choices = ints("choices", choices, {a.rows, kAny});
  a.top = choices.size(1);
  check.require(a.top >= 1 && a.top <= std::min(kMaxTop, a.experts), "a row must choose from 1 to ",
                std::min(kMaxTop, a.experts), " experts, not ", a.top);
  a.weights = check.floats("weights", weights, {a.rows, a.top});
  a.places = ints("places", places, {a.rows, a.top});
  a.sources = ints("sources", sources, {choices.numel()});
  check.require(first >= 0 && held >= 0 && first <= a.experts - held, "there are no ", held, " experts from number ",
                first);
  a.held = held;
  check.require(tile_rows > 0 && tile_rows <= INT_MAX / 2, "a tile cannot have ", tile_rows, " rows");
  a.tiles = expert_tiles(check, tiles);
  a.tile_count = tiles.size(0);
  const int64_t used = std::min<int64_t>(a.held, choices.numel());
  const int64_t needed = used + (tile_rows < a.rows ? (choices.numel() - used) / tile_rows : 0);
  check.require(a.tile_count >= needed, "these choices may need ", needed, " tiles, not ", a.tile_count);
  a.first = first, a.tile_rows = tile_rows, a.multiplier = multiplier, a.normalise = normalise;
  if (a.rows > 0) Device(logits).run(a);
}

// All but the height, which a gate makes twice the width of `out`.
inline Grouping grouping(const Checker& check, const Tensor& x, const OptionalTensor& sources, const Tensor& tiles,
                         int64_t experts, const Tensor& out) {
  Grouping g{check.dtype()};
  g.x = check.rows("x", x, {kAny, kAny});
  g.rows = x.size(0);
  g.out = check.data("out", out, {sources ? kAny : g.rows, kAny}, x.scalar_type(), 0);
  g.places = out.size(0);
  if (sources) g.sources = check.indices("sources", *sources, {g.places});
  g.tiles = expert_tiles(check, tiles);
  g.tile_count = tiles.size(0);
  check.require(experts > 0 && experts <= kMaxExperts, "there must be from 1 to ", kMaxExperts, " experts");
  check.require(experts * out.size(1) <= INT_MAX / 4, "the experts must have under 2^29 outputs in all");
  g.experts = experts;
  return g;
}

template <class Device>
Tensor sum_experts(const Tensor& results, const Tensor& places, const Tensor& weights, const OptionalTensor& onto) {
  const Checker check("sum_experts", results);
  ExpertSumArgs a{check.dtype()};
  a.results = check.rows("results", results, {kAny, kAny});
  a.result_count = results.size(0), a.size = results.size(1);
  a.places = check.indices("places", places, {kAny, kAny});
  a.rows = places.size(0), a.top = places.size(1);
  a.weights = static_cast<float*>(check.data("weights", weights, {a.rows, a.top}, ScalarType::Float, 0));
  if (onto) a.onto = check.rows("onto", *onto, {a.rows, a.size});
  Tensor out = allocate(results, {a.rows, a.size});
  a.out = out.data_ptr();
  if (out.numel() > 0) Device(results).run(a);
  return out;
}

}  // namespace pinion
