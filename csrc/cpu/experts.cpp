// Routing, and the loop over experts. Nearly all the time goes to `linear`, so the rest is plain code.
#include "cpu/experts.h"

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/expert_operators.h"
#include "cpu/operators.h"

namespace pinion::cpu {
namespace {

template <class Body>
void with_scalar(DType dtype, const Body& body) {
  if (dtype == DType::Float32) return body(float{});
  dtype == DType::Float16 ? body(torch::headeronly::Half{}) : body(torch::headeronly::BFloat16{});
}

template <class Task>
void for_rows(int rows, int64_t cost_each, const Task& task) {
  run_tasks(rows, rows * cost_each, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }, &task);
}

void choose(const RouteArgs& a, int64_t row) {
  float scores[kMaxExperts], keys[kMaxExperts];
  with_scalar(a.dtype, [&](auto zero) {
    std::copy_n(static_cast<decltype(zero)*>(a.logits.data) + row * a.logits.stride, a.experts, scores);
  });
  float* const end = scores + a.experts;
  if (a.scores == Scores::Softmax) {
    std::transform(scores, end, scores,
                   [most = *std::max_element(scores, end)](float x) { return std::exp(x - most); });
    std::transform(scores, end, scores, [sum = std::accumulate(scores, end, 0.f)](float x) { return x / sum; });
  } else {
    std::transform(scores, end, scores, [](float x) { return std::sqrt(x > 20 ? x : std::log1p(std::exp(x))); });
  }
  int order[kMaxExperts];
  for (int e = 0; e < a.experts; ++e) {
    const float key = scores[e] + (a.bias ? a.bias[e] : 0);
    order[e] = e, keys[e] = std::isnan(key) ? INFINITY : key;  // So that a NaN reaches the result.
  }
  std::partial_sort(order, order + a.top, order + a.experts,
                    [&](int i, int j) { return keys[i] > keys[j] || (keys[i] == keys[j] && i < j); });
  const float total = std::accumulate(order, order + a.top, 1e-20f, [&](float sum, int e) { return sum + scores[e]; });
  for (int k = 0; k < a.top; ++k) {
    const int e = a.choices[row * a.top + k] = order[k];
    a.weights[row * a.top + k] = scores[e] / (a.normalise ? total : 1) * a.multiplier * (a.scales ? a.scales[e] : 1);
  }
}

// From a panel's first output on.
Matrix part_of(const Matrix& m, int64_t first, int outputs) {
  const int64_t scales = m.scales ? first * (m.inputs / m.group) : 0;
  Matrix part = m;
  part.outputs = outputs;
  part.panels += first * m.inputs * m.bits / 8;
  part.scales = static_cast<const char*>(m.scales) + scales * (m.type == DType::Float32 ? 4 : 2);
  if (m.zeros) part.zeros += scales;
  return part;
}

void check_indices(const Grouping& g) {
  for (const ExpertTile* tile = g.tiles; tile < g.tiles + g.tile_count; ++tile) {
    STD_TORCH_CHECK(tile->expert >= 0 && tile->expert < g.experts && tile->start >= 0 && tile->count >= 0 &&
                        tile->count <= g.places - tile->start,
                    "tiles[", tile - g.tiles, "] is outside the ", g.experts, " experts or the ", g.places, " places");
  }
  for (int i = 0; g.sources && i < g.places; ++i) {
    STD_TORCH_CHECK(g.sources[i] >= 0 && g.sources[i] < g.rows, "sources[", i, "] is ", g.sources[i], ", outside the ",
                    g.rows, " rows of x");
  }
}

GroupedArgs grouped_args(const Checker& check, const Tensor& x, const OptionalTensor& sources, const Tensor& tiles,
                         int64_t experts, const Tensor& out) {
  GroupedArgs a{grouping(check, x, sources, tiles, experts, out)};
  a.grouping.height = out.size(1);
  a.matrix.inputs = x.size(1), a.matrix.outputs = experts * out.size(1);
  return a;
}

void grouped_packed_linear(const Tensor& x, const OptionalTensor& sources, const Tensor& tiles, int64_t experts,
                           const Tensor& panels, const Tensor& out) {
  const Checker check("grouped_packed_linear", x);
  GroupedArgs a = grouped_args(check, x, sources, tiles, experts, out);
  add_panels(a.matrix, "grouped_packed_linear", check, panels);
  if (out.numel() > 0) Device(x).run(a);
}

void grouped_narrow_linear(const Tensor& x, const OptionalTensor& sources, const Tensor& tiles, int64_t experts,
                           const Tensor& words, int64_t coding, const OptionalTensor& scales,
                           const OptionalTensor& zeros, bool rounds_inputs, const Tensor& out) {
  const Checker check("grouped_narrow_linear", x);
  GroupedArgs a = grouped_args(check, x, sources, tiles, experts, out);
  add_words(a.matrix, "grouped_narrow_linear", check, words, coding, scales, zeros);
  a.rounds_inputs = checked_rounding(check, a.matrix, rounds_inputs);
  if (out.numel() > 0) Device(x).run(a);
}

}  // namespace

void execute(const RouteArgs& a) {
  for_rows(a.rows, 16 * a.experts, [&](int64_t row) { choose(a, row); });
  const int pairs = a.rows * a.top;
  const auto held = [&](int pair) { return a.choices[pair] >= a.first && a.choices[pair] < a.first + a.held; };
  int counts[kMaxExperts] = {}, next[kMaxExperts];
  for (int pair = 0; pair < pairs; ++pair) ++counts[a.choices[pair]];
  std::fill_n(a.tiles, a.tile_count, ExpertTile{});
  std::fill_n(a.sources, pairs, 0);
  for (int e = 0, start = 0, tile = 0; e < a.held; start += counts[a.first + e++]) {
    next[e] = start;
    for (int done = 0, count = counts[a.first + e]; done < count; done += a.tile_rows) {
      a.tiles[tile++] = {e, start + done, std::min(a.tile_rows, count - done)};
    }
  }
  for (int pair = 0; pair < pairs; ++pair) {
    a.places[pair] = held(pair) ? next[a.choices[pair] - a.first]++ : -1;
    if (held(pair)) a.sources[a.places[pair]] = pair / a.top;
  }
}

void execute(const GroupedArgs& a) {
  const Grouping& g = a.grouping;
  check_indices(g);
  static thread_local std::vector<char> gathered, widened;
  const int64_t size = g.dtype == DType::Float32 ? 4 : 2, in_bytes = a.matrix.inputs * size,
                out_bytes = g.height * size;
  const auto x_row = [&](int place) {
    return static_cast<char*>(g.x.data) + (g.sources ? g.sources[place] : place) * g.x.stride * size;
  };
  for (const ExpertTile* tile = g.tiles; tile < g.tiles + g.tile_count; ++tile) {
    if (tile->count == 0) continue;
    // An expert that starts inside a panel also computes the outputs before its own, and drops them.
    const int first = tile->expert * g.height, extra = first % kPanel;
    char* const out = static_cast<char*>(g.out) + tile->start * out_bytes;
    LinearArgs product{};
    product.matrix = part_of(a.matrix, first - extra, extra + g.height);
    product.dtype = g.dtype, product.rows = tile->count, product.rounds_inputs = a.rounds_inputs;
    product.x = {x_row(tile->start), g.x.stride}, product.out = out;
    if (g.sources && tile->count > 1) {
      gathered.resize(std::max<size_t>(gathered.size(), tile->count * in_bytes));
      for (int r = 0; r < tile->count; ++r)
        std::copy_n(x_row(tile->start + r), in_bytes, gathered.data() + r * in_bytes);
      product.x = {gathered.data(), a.matrix.inputs};
    }
    const int64_t pitch = extra * size + out_bytes;
    if (extra) widened.resize(tile->count * pitch), product.out = widened.data();
    linear(product);
    for (int r = 0; extra && r < tile->count; ++r) {
      std::copy_n(widened.data() + r * pitch + extra * size, out_bytes, out + r * out_bytes);
    }
  }
}

void execute(const ExpertSumArgs& a) {
  for (int64_t i = 0; i < int64_t{a.rows} * a.top; ++i) {
    STD_TORCH_CHECK(a.places[i] < a.result_count, "sum_experts: place ", a.places[i], " is outside the ",
                    a.result_count, " results");
  }
  with_scalar(a.dtype, [&](auto zero) {
    using T = decltype(zero);
    for_rows(a.rows, int64_t{a.top} * a.size, [&](int64_t row) {
      constexpr int kAtOnce = 256;
      for (int start = 0; start < a.size; start += kAtOnce) {
        const int count = std::min(kAtOnce, a.size - start);
        float sums[kAtOnce] = {};
        const auto add = [&](const Rows& rows, int64_t index, float weight) {
          const T* const from = static_cast<const T*>(rows.data) + index * rows.stride + start;
          for (int i = 0; i < count; ++i) sums[i] += weight * float(from[i]);
        };
        if (a.onto.data) add(a.onto, row, 1);
        for (int64_t pair = row * a.top; pair < (row + 1) * a.top; ++pair) {
          if (a.places[pair] >= 0) add(a.results, a.places[pair], a.weights[pair]);
        }
        std::copy_n(sums, count, static_cast<T*>(a.out) + row * a.size + start);
      }
    });
  });
}

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def(
      "route(Tensor logits, Tensor? bias, Tensor? scales, int scores, bool normalise, float multiplier, int first, "
      "int held, int tile_rows, Tensor(a!) choices, Tensor(b!) weights, Tensor(c!) places, Tensor(d!) sources, "
      "Tensor(e!) tiles) -> ()");
  library.def("sum_experts(Tensor results, Tensor places, Tensor weights, Tensor? onto) -> Tensor");
  library.def(
      "grouped_packed_linear(Tensor x, Tensor? sources, Tensor tiles, int experts, Tensor panels, Tensor(a!) out) -> "
      "()");
  library.def(
      "grouped_narrow_linear(Tensor x, Tensor? sources, Tensor tiles, int experts, Tensor words, int coding, "
      "Tensor? scales, Tensor? zeros, bool rounds_inputs, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CPU, library) {
  library.impl("route", TORCH_BOX(&route<Device>));
  library.impl("sum_experts", TORCH_BOX(&sum_experts<Device>));
  library.impl("grouped_packed_linear", TORCH_BOX(&grouped_packed_linear));
  library.impl("grouped_narrow_linear", TORCH_BOX(&grouped_narrow_linear));
}

}  // namespace pinion::cpu
