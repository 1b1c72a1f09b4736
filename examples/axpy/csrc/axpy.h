// What the two kernels share. It uses only torch's stable ABI, so one build serves every torch from 2.10 on.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/Dispatch_v2.h>

#include <type_traits>

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// 16-bit numbers are multiplied and added as floats.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Checks the tensors, and calls kernel(a, x, y, out, count) on dense data of their type.
template <class Kernel>
Tensor run_axpy(double a, const Tensor& x, const Tensor& y, Kernel kernel) {
  STD_TORCH_CHECK(x.sizes().equals(y.sizes()), "axpy: x and y must have one shape");
  STD_TORCH_CHECK(x.scalar_type() == y.scalar_type(), "axpy: x and y must have one dtype");
  STD_TORCH_CHECK(x.device() == y.device(), "axpy: x and y must be on one device");
  const Tensor dense_x = torch::stable::contiguous(x), dense_y = torch::stable::contiguous(y);
  Tensor out = torch::stable::new_empty(x, x.sizes());
  if (out.numel() == 0) return out;
  THO_DISPATCH_V2(x.scalar_type(), "axpy", AT_WRAP([&] {
                    kernel(Wide<scalar_t>(a), dense_x.const_data_ptr<scalar_t>(), dense_y.const_data_ptr<scalar_t>(),
                           out.mutable_data_ptr<scalar_t>(), out.numel());
                  }),
                  ScalarType::Double, ScalarType::Float, ScalarType::Half, ScalarType::BFloat16);
  return out;
}
