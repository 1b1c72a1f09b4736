// The front ends of the operators that only the CPU has.
#pragma once

#include "common/operators.h"
#include "cpu/device.h"

namespace pinion::cpu {

inline void packed_linear(const Tensor& x, const Tensor& panels, const OptionalTensor& bias, const Tensor& out) {
  const Checker check("packed_linear", panels);
  LinearArgs a{};
  a.weight_type = check.dtype();
  a.x.data = check.data("x", x, {kAny, kAny}, ScalarType::Float, 1);
  a.x.stride = x.stride(0), a.rows = x.size(0), a.inputs = x.size(1);
  a.out = static_cast<float*>(check.data("out", out, {a.rows, kAny}, ScalarType::Float, 0));
  const int64_t outputs = a.outputs = out.size(1);
  a.panels = check.data("panels", panels, {(outputs + kPanel - 1) / kPanel, a.inputs, kPanel}, panels.scalar_type(), 0);
  if (bias) a.bias = static_cast<const float*>(check.data("bias", *bias, {outputs}, ScalarType::Float, 0));
  if (a.rows > 0 && outputs > 0) Device(x).run(a);
}

inline void gate_into(const Tensor& x, int64_t kind, const Tensor& out) {
  const Checker check("gate_into", x);
  check.require(kind >= 0 && kind <= static_cast<int>(Activation::GeluTanh), "there is no activation number ", kind);
  ActivationArgs a{check.dtype(), static_cast<Activation>(kind)};
  a.out = check.data("out", out, {kAny, kAny}, x.scalar_type(), 0);
  a.tokens = out.size(0), a.size = out.size(1);
  a.x = check.rows("x", x, {a.tokens, 2 * out.size(1)});
  if (x.numel() > 0) Device(x).run(a);
}

inline CollectiveArgs collective_args(const char* op, const Tensor& x, const Tensor& mailboxes, int64_t rank) {
  STD_TORCH_CHECK(x.is_contiguous(), op, ": x must be dense; call .contiguous()");
  STD_TORCH_CHECK(mailboxes.scalar_type() == ScalarType::Byte && mailboxes.dim() == 2 && mailboxes.is_contiguous(), op,
                  ": mailboxes must be a dense uint8 matrix");
  CollectiveArgs a{};
  a.mailboxes = static_cast<char*>(mailboxes.data_ptr()), a.ranks = mailboxes.size(0),
  a.mailbox_bytes = mailboxes.size(1);
  STD_TORCH_CHECK(
      a.mailbox_bytes > kMailboxHeader && a.mailbox_bytes % kMailboxHeader == 0 && a.mailbox_bytes <= INT_MAX, op,
      ": a mailbox must be a multiple of ", kMailboxHeader, " bytes, larger than that and under 2 GiB");
  STD_TORCH_CHECK(rank >= 0 && rank < a.ranks, op, ": there is no rank ", rank, " among ", a.ranks);
  a.rank = rank, a.data = static_cast<char*>(x.data_ptr()), a.bytes = x.numel() * x.element_size();
  return a;
}

inline void shared_all_reduce(const Tensor& x, const Tensor& mailboxes, int64_t rank) {
  CollectiveArgs a = collective_args("shared_all_reduce", x, mailboxes, rank);
  a.dtype = Checker("shared_all_reduce", x).dtype();
  if (a.bytes > 0) Device(x).run(a);
}

inline void shared_all_gather(const Tensor& x, const Tensor& mailboxes, int64_t rank, const Tensor& out) {
  CollectiveArgs a = collective_args("shared_all_gather", x, mailboxes, rank);
  STD_TORCH_CHECK(out.is_contiguous() && out.scalar_type() == x.scalar_type() && out.numel() == a.ranks * x.numel(),
                  "shared_all_gather: out must be dense, of x's dtype and ", a.ranks, " times its size");
  a.gathered = static_cast<char*>(out.data_ptr());
  if (a.bytes > 0) Device(x).run(a);
}

}  // namespace pinion::cpu
