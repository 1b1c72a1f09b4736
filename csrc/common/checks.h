// Turns tensors into pointers, refusing any that a kernel could not safely read.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <climits>
#include <initializer_list>
#include <optional>
#include <string>

#include "common/arguments.h"

namespace pinion {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::initializer_list<int64_t>;

constexpr int64_t kAny = -1;

// An uninitialised dense tensor on the device of `like`.
inline Tensor allocate(const Tensor& like, torch::headeronly::IntHeaderOnlyArrayRef sizes, int32_t dtype) {
  int64_t strides[3], stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = stride;
    stride *= sizes[i] > 0 ? sizes[i] : 1;
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle handle;
  const auto status = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, dtype, device_type,
                                               like.get_device_index(), &handle);
  STD_TORCH_CHECK(status == TORCH_SUCCESS, "out of memory: could not allocate ", stride, " elements");
  return Tensor(handle);
}

inline Tensor allocate(const Tensor& like, torch::headeronly::IntHeaderOnlyArrayRef sizes) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  return allocate(like, sizes, dtype);
}

// Checks one call's tensors against its first, which sets the device and the floating-point type.
class Checker {
 public:
  Checker(const char* op, const Tensor& first)
      : op_(op), type_(first.scalar_type()), cuda_(first.is_cuda()), index_(first.get_device_index()) {
    require(type_ == ScalarType::Float || type_ == ScalarType::Half || type_ == ScalarType::BFloat16,
            "the dtype must be float32, float16 or bfloat16, not ", type_);
  }

  DType dtype() const {
    return type_ == ScalarType::Float ? DType::Float32 : type_ == ScalarType::Half ? DType::Float16 : DType::BFloat16;
  }

  template <class... Words>
  void require(bool condition, const Words&... words) const {
    STD_TORCH_CHECK(condition, op_, ": ", words...);
  }

  // The first `strided` dimensions may have any stride; the others must be dense.
  void* data(const char* name, const Tensor& tensor, Shape shape, ScalarType type, size_t strided) const {
    require(tensor.defined(), name, " must be a tensor");
    require(cuda_ ? tensor.is_cuda() && tensor.get_device_index() == index_ : tensor.is_cpu(), name,
            " is on another device than the other arguments");
    const ScalarType actual = tensor.scalar_type();
    require(actual == type, name, " must have dtype ", type, ", not ", actual);

    const auto sizes = tensor.sizes();
    bool fits = sizes.size() == shape.size();
    for (size_t i = 0; fits && i < sizes.size(); ++i) fits = shape.begin()[i] == kAny || shape.begin()[i] == sizes[i];
    if (!fits) require(false, name, " must have shape ", describe(shape), ", not ", describe(sizes));

    const auto strides = tensor.strides();
    const bool empty = tensor.numel() == 0;
    int64_t dense = 1;
    for (size_t i = sizes.size(); i-- > 0;) {
      require(sizes[i] <= INT_MAX / 2 && dense <= INT_MAX / 2, name,
              " is too large: a row or a dimension holds 2^30 or more");
      if (i < strided) continue;
      require(empty || sizes[i] == 1 || strides[i] == dense, name, " must be dense in dimension ", i,
              "; call .contiguous()");
      dense *= sizes[i];
    }
    return tensor.data_ptr();
  }

  Rows rows(const char* name, const Tensor& tensor, Shape shape) const {
    void* pointer = data(name, tensor, shape, type_, 1);
    return {pointer, tensor.stride(0)};
  }

  const void* optional_vector(const char* name, const std::optional<Tensor>& tensor, int64_t size) const {
    return tensor ? data(name, *tensor, {size}, type_, 0) : nullptr;
  }

  float* floats(const char* name, const Tensor& tensor, Shape shape) const {
    return static_cast<float*>(data(name, tensor, shape, ScalarType::Float, 0));
  }

  const int32_t* indices(const char* name, const Tensor& tensor, Shape shape, size_t strided = 0) const {
    return static_cast<const int32_t*>(data(name, tensor, shape, ScalarType::Int, strided));
  }

  // One struct of 32-bit fields in each row.
  template <class Record>
  const Record* records(const char* name, const Tensor& tensor, int64_t count) const {
    return static_cast<const Record*>(data(name, tensor, {count, sizeof(Record) / 4}, ScalarType::Int, 0));
  }

  Cache cache(const Tensor& keys, const Tensor& values, const std::optional<Tensor>& coding, int64_t kv_heads,
              int64_t head_size) const {
    const ScalarType type = coding ? ScalarType::Float8_e4m3fn : type_;
    Cache cache{};
    cache.keys = {data("k_cache", keys, {kAny, kAny, kv_heads, head_size}, type, 1), keys.stride(0)};
    cache.blocks = keys.size(0);
    const int64_t block_size = keys.size(1);
    cache.values = {data("v_cache", values, {cache.blocks, block_size, keys.size(2), head_size}, type, 1),
                    values.stride(0)};
    if (coding) {
      cache.coding = data("coding", *coding, {kCodingLines, keys.size(2), head_size}, type_, 0);
      require(head_size <= kMaxHeadSize, "an FP8 cache takes head sizes up to ", kMaxHeadSize, ", not ", head_size);
    }
    require(block_size >= 16 && block_size <= 256 && (block_size & (block_size - 1)) == 0,
            "the block size must be a power of two from 16 to 256, not ", block_size);
    cache.block_shift = __builtin_ctzll(block_size);
    return cache;
  }

 private:
  template <class Sizes>
  static std::string describe(const Sizes& sizes) {
    std::string text;
    for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
    return "[" + text + "]";
  }

  const char* op_;
  ScalarType type_;
  bool cuda_;
  int32_t index_;
};

}  // namespace pinion
