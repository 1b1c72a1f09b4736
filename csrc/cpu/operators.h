// The front ends of the operators that only the CPU has.
#pragma once

#include "common/operators.h"
#include "cpu/device.h"

namespace pinion::cpu {

// All of a product but its matrix, of which this sets only the size.
inline LinearArgs linear_args(const Checker& check, const Tensor& x, const OptionalTensor& bias, const Tensor& out) {
  LinearArgs a{};
  a.dtype = check.dtype();
  a.x = check.rows("x", x, {kAny, kAny});
  a.rows = x.size(0), a.matrix.inputs = x.size(1);
  a.out = check.data("out", out, {a.rows, kAny}, x.scalar_type(), 0);
  a.matrix.outputs = out.size(1);
  if (bias) a.bias = static_cast<const float*>(check.data("bias", *bias, {a.matrix.outputs}, ScalarType::Float, 0));
  return a;
}

inline int64_t panel_count(const Matrix& m) { return (m.outputs + kPanel - 1) / kPanel; }

inline void add_panels(Matrix& m, const char* op, const Checker& check, const Tensor& panels) {
  m.coding = Coding::Plain, m.type = Checker(op, panels).dtype(), m.bits = 8 * panels.element_size();
  m.panels = static_cast<char*>(check.data("panels", panels, {panel_count(m), m.inputs, kPanel}, panels.scalar_type(), 0));
}

inline void packed_linear(const Tensor& x, const Tensor& panels, const OptionalTensor& bias, const Tensor& out) {
  const Checker check("packed_linear", x);
  LinearArgs a = linear_args(check, x, bias, out);
  add_panels(a.matrix, "packed_linear", check, panels);
  if (a.rows > 0 && a.matrix.outputs > 0) Device(x).run(a);
}

inline void add_words(Matrix& m, const char* op, const Checker& check, const Tensor& words, int64_t coding,
                      const OptionalTensor& scales, const OptionalTensor& zeros) {
  check.require(coding >= 0 && coding < static_cast<int>(Coding::Plain), "there is no coding number ", coding);
  m.coding = static_cast<Coding>(coding);
  m.bits = bits_of(m.coding);
  check.require(m.inputs > 0 && m.inputs % kBlock == 0, "the inputs must be a positive multiple of ", kBlock, ", not ", m.inputs);
  const int64_t panels = panel_count(m);
  m.panels = static_cast<char*>(check.data("words", words, {panels, m.inputs / (32 / m.bits), kPanel}, ScalarType::Int, 0));
  check.require(scales.has_value() == (m.coding != Coding::BFloat16), "every coding but bfloat16 has scales");
  check.require(!zeros || m.coding == Coding::Int8 || m.coding == Coding::Int4, "only integers have zeros");
  m.group = m.inputs;
  if (!scales) return;
  m.type = Checker(op, *scales).dtype();
  m.scales = check.data("scales", *scales, {panels, kAny, kPanel}, scales->scalar_type(), 0);
  const int64_t groups = scales->size(1);
  check.require(groups > 0 && m.inputs % (groups * kBlock) == 0, "the ", m.inputs, " inputs do not make ", groups,
                " groups of a multiple of ", kBlock);
  m.group = m.inputs / groups;
  if (zeros) m.zeros = static_cast<BFloat*>(check.data("zeros", *zeros, {panels, groups, kPanel}, ScalarType::BFloat16, 0));
}

inline bool checked_rounding(const Checker& check, const Matrix& m, bool rounds_inputs) {
  check.require(!rounds_inputs || (!m.zeros && (m.coding == Coding::Int8 || m.coding == Coding::Int4)),
                "rounds_inputs needs integers without zeros");
  return rounds_inputs;
}

inline void narrow_linear(const Tensor& x, const Tensor& words, int64_t coding, const OptionalTensor& scales,
                          const OptionalTensor& zeros, bool rounds_inputs, const OptionalTensor& bias,
                          const Tensor& out) {
  const Checker check("narrow_linear", x);
  LinearArgs a = linear_args(check, x, bias, out);
  add_words(a.matrix, "narrow_linear", check, words, coding, scales, zeros);
  a.rounds_inputs = checked_rounding(check, a.matrix, rounds_inputs);
  if (a.rows > 0 && a.matrix.outputs > 0) Device(x).run(a);
}

inline void narrow_lookup(const Tensor& indices, const Tensor& words, int64_t coding, const OptionalTensor& scales,
                          const OptionalTensor& zeros, const Tensor& out) {
  const Checker check("narrow_lookup", out);
  LookupArgs a{};
  a.dtype = check.dtype();
  a.indices = check.indices("indices", indices, {kAny});
  a.count = indices.size(0);
  a.out = check.data("out", out, {a.count, kAny}, out.scalar_type(), 0);
  check.data("words", words, {kAny, kAny, kPanel}, ScalarType::Int, 0);
  a.matrix.inputs = out.size(1), a.matrix.outputs = words.size(0) * kPanel;
  add_words(a.matrix, "narrow_lookup", check, words, coding, scales, zeros);
  if (a.count > 0) Device(out).run(a);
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

inline Tensor activation(const Tensor& x, int64_t kind) {
  const Checker check("activation", x);
  check.require(kind >= 0 && kind <= static_cast<int>(Activation::Tanh), "there is no activation number ", kind);
  ActivationArgs a{check.dtype(), static_cast<Activation>(kind)};
  a.x = check.rows("x", x, {kAny, kAny});
  a.tokens = x.size(0), a.size = x.size(1), a.plain = true;
  Tensor out = allocate(x, x.sizes());
  a.out = out.data_ptr();
  if (x.numel() > 0) Device(x).run(a);
  return out;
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
