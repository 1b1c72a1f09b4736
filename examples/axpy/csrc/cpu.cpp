#include "axpy.h"

static Tensor axpy_cpu(double a, Tensor x, Tensor y) {
  return run_axpy(a, x, y, [](auto a, const auto* x, const auto* y, auto* out, int64_t count) {
    torch::stable::parallel_for(0, count, /*grain_size=*/1 << 15, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) out[i] = a * decltype(a)(x[i]) + decltype(a)(y[i]);
    });
  });
}

STABLE_TORCH_LIBRARY(axpy, library) { library.def("axpy(float a, Tensor x, Tensor y) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(axpy, CPU, library) { library.impl("axpy", TORCH_BOX(&axpy_cpu)); }
