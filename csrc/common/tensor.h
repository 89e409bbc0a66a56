// A borrowed view of a strided tensor, and the checks that ops make on one.
// Ops see no torch type, so they also run under an emulator or a sanitizer without torch.
#pragma once

#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "common/dtype.h"
#include "common/head_tensor.h"

namespace backend_plugin {

struct Tensor {
  void* data;
  DType dtype;
  int64_t rank;
  const int64_t* sizes;
  const int64_t* strides;  // in elements

  int64_t row_size() const { return sizes[rank - 1]; }
  int64_t rows() const;
  int64_t element_bytes() const;
  char* at(int64_t offset) const { return static_cast<char*>(data) + offset * element_bytes(); }
  // A row spans the last dimension; `index` counts through all the others.
  char* row(int64_t index) const;
  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

using OptionalTensor = std::optional<Tensor>;

// `tensor` must have three dimensions.
HeadTensor heads_of(const Tensor& tensor);

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

constexpr int64_t kAnySize = -1;

// Each of these also requires that the last dimension is contiguous.
void require_floating(const char* name, const Tensor& tensor);
void require_tensor(const char* name, const Tensor& tensor, DType dtype,
                    std::initializer_list<int64_t> sizes);
void require_like(const char* name, const Tensor& tensor, const Tensor& model, int64_t row_size);

// Checks that `query_starts` holds the index of each request's first token, and then `tokens`.
void require_query_starts(const Tensor& query_starts, int64_t requests, int64_t tokens);

}  // namespace backend_plugin
