// The entry points of the kernels that stand in for small operators of torch. In a decode step those cost several times
// as much, as they neither start early nor let the next product fetch its weights.
#pragma once

#include "cuda/kernels.h"

namespace pinion::cuda {

// out[r, c] = x[r, columns[c]]
struct PickArgs {
  DType dtype;
  Rows out, x;
  const int32_t* columns;
  int rows, width;
};

// x[r, h, i] *= sigmoid(gates[r, h, size + i])
struct HeadGateArgs {
  DType dtype;
  Rows x, gates;
  int rows, heads, size;
};

void pick_columns(const Queue&, const PickArgs&);
void gate_heads(const Queue&, const HeadGateArgs&);

}  // namespace pinion::cuda
