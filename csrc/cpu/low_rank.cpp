#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(pinion, library) {
  library.def(
      "low_rank(Tensor x, Tensor down, Tensor up, Tensor ranks, Tensor slots, int[] sizes, bool invariant, Tensor(a!) "
      "y) -> ()");
}
