// The entry points of the kernels for experts.
#pragma once

#include "common/experts.h"
#include "cuda/kernels.h"

namespace pinion::cuda {

// The most places in a tile, for products that memory limits and for the others. engine/native/experts.py knows these
// too.
constexpr int kShortTile = 32, kTallTile = 128;

// When `gated`, an expert has twice the `outputs`, and the activation of the first half multiplies the second. Before
// that the first is kept below `limit`, and the second within it on both sides.
struct GroupedArgs {
  Grouping grouping;
  const void* weight;
  int inputs, outputs, tile_rows;
  bool gated;
  Activation activation;
  float limit;
};

void route(const Queue&, const RouteArgs&);
void grouped_linear(const Queue&, const GroupedArgs&);
bool has_hopper_grouped_linear(const Queue&);
void hopper_grouped_linear(const Queue&, const GroupedArgs&);
void sum_experts(const Queue&, const ExpertSumArgs&);

}  // namespace pinion::cuda
