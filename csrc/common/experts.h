// The arguments of a mixture of experts. Plain data only, as in arguments.h. engine/native/experts.py describes them.
#pragma once

#include "common/arguments.h"

namespace pinion {

// MAX_EXPERTS and MAX_TOP in engine/native/experts.py.
constexpr int kMaxExperts = 512, kMaxTop = 32;

// In the order of SCORES there.
enum class Scores { Softmax, SqrtSoftplus };

// Consecutive places that go through one expert. A spare tile has a count of 0.
struct alignas(16) ExpertTile {
  int32_t expert, start, count, unused;
};

// `bias` and `scales` may be null. This rank holds `held` experts, from `first` on.
struct RouteArgs {
  DType dtype;
  Scores scores;
  Rows logits;
  const float *bias, *scales;
  float* weights;
  int32_t *choices, *places, *sources;
  ExpertTile* tiles;
  int rows, experts, top, first, held, tile_count, tile_rows;
  float multiplier;
  bool normalise;
};

// Place p of `out` is a row of x times the matrix of its tile's expert: row `sources[p]`, or p if that is null.
// Each expert has `height` rows of one tall matrix.
struct Grouping {
  DType dtype;
  void* out;
  Rows x;
  const int32_t* sources;
  const ExpertTile* tiles;
  int rows, places, tile_count, experts, height;
};

// `onto.data` may be null.
struct ExpertSumArgs {
  DType dtype;
  void* out;
  Rows results, onto;
  const int32_t* places;
  const float* weights;
  int rows, top, size, result_count;
};

}  // namespace pinion
