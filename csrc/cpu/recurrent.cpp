// The schemas of Gated DeltaNet's operators, and their CPU side.
#include "common/recurrent_operators.h"
#include "cpu/operators.h"

namespace pinion::cpu {

void check_indices(const StateMoves& m) {
  for (int s = 0; s < m.sequences; ++s) {
    STD_TORCH_CHECK(m.sources[s] < m.slots && m.targets[s] < m.slots, "moves[:, ", s, "] is outside the ", m.slots,
                    " slots");
    STD_TORCH_CHECK(m.query_start[s] >= 0 && m.query_start[s] <= m.query_start[s + 1] && m.query_start[s + 1] <= m.rows,
                    "query_start must rise from 0 to at most the ", m.rows, " rows");
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def(
      "causal_convolution(Tensor x, Tensor weight, Tensor(a!) states, Tensor query_start, Tensor moves, "
      "int max_query_len, Tensor(b!) out) -> ()");
  library.def(
      "delta_rule(Tensor qkv, Tensor gates, Tensor strengths, Tensor decays, Tensor rates, Tensor decay_bias, "
      "Tensor norm_weight, float eps, Tensor(a!) states, Tensor query_start, Tensor moves, int max_query_len, "
      "bool in_order, Tensor(b!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(pinion, CPU, library) {
  library.impl("causal_convolution", TORCH_BOX(&causal_convolution<Device>));
  library.impl("delta_rule", TORCH_BOX(&delta_rule<Device>));
}

}  // namespace pinion::cpu
