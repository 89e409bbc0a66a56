#include "common/tensor.h"

#include <algorithm>

namespace backend_plugin {
namespace {

void require_dense_rows(const char* name, const Tensor& tensor) {
  require(tensor.rank >= 1, name, " needs at least one dimension");
  require(tensor.strides[tensor.rank - 1] == 1 || tensor.row_size() <= 1 || tensor.rows() == 0,
          name, " must be contiguous in its last dimension");
}

void print_sizes(std::ostream& stream, const int64_t* sizes, int64_t rank) {
  stream << '[';
  for (int64_t dim = 0; dim < rank; ++dim) {
    stream << (dim ? ", " : "") << (sizes[dim] == kAnySize ? "*" : std::to_string(sizes[dim]));
  }
  stream << ']';
}

}  // namespace

int64_t Tensor::rows() const {
  int64_t count = 1;
  for (int64_t dim = 0; dim + 1 < rank; ++dim) count *= sizes[dim];
  return count;
}

int64_t Tensor::element_bytes() const {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  if (dtype == DType::kInt8) return 1;
  return dtype == DType::kInt64 ? 8 : 4;
}

char* Tensor::row(int64_t index) const {
  int64_t offset = 0;
  for (int64_t dim = rank - 2; dim > 0; --dim) {
    offset += index % sizes[dim] * strides[dim];
    index /= sizes[dim];
  }
  return at(offset + index * strides[0]);
}

HeadTensor heads_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1]};
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  static const char* const kNames[] = {
      "bfloat16", "float16", "float32", "int32", "int64", "int8", "an unsupported dtype"};
  return stream << kNames[static_cast<int>(dtype)];
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  print_sizes(stream << tensor.dtype << ' ', tensor.sizes, tensor.rank);
  return stream;
}

void require_floating(const char* name, const Tensor& tensor) {
  require(static_cast<int>(tensor.dtype) < kFloatingDTypes, name,
          " must be bfloat16, float16 or float32, not ", tensor.dtype);
  require_dense_rows(name, tensor);
}

void require_tensor(const char* name, const Tensor& tensor, DType dtype,
                    std::initializer_list<int64_t> sizes) {
  const auto fits = [](int64_t wanted, int64_t size) {
    return wanted == kAnySize || wanted == size;
  };
  if (tensor.dtype != dtype ||
      !std::equal(sizes.begin(), sizes.end(), tensor.sizes, tensor.sizes + tensor.rank, fits)) {
    std::ostringstream wanted;
    print_sizes(wanted, sizes.begin(), static_cast<int64_t>(sizes.size()));
    fail(name, " must be ", dtype, ' ', wanted.str(), ", not ", tensor);
  }
  require_dense_rows(name, tensor);
}

void require_like(const char* name, const Tensor& tensor, const Tensor& model, int64_t row_size) {
  require(tensor.dtype == model.dtype && tensor.rank == model.rank &&
              std::equal(model.sizes, model.sizes + model.rank - 1, tensor.sizes) &&
              tensor.row_size() == row_size,
          name, " must match ", model, " with ", row_size, " in its last dimension, not ", tensor);
  require_dense_rows(name, tensor);
}

void require_query_starts(const Tensor& query_starts, int64_t requests, int64_t tokens) {
  require_tensor("query_starts", query_starts, DType::kInt32, {requests + 1});
  const int32_t* starts = query_starts.as<int32_t>();
  require(starts[0] == 0 && starts[requests] == tokens, "query_starts must run from 0 to the ",
          tokens, " query tokens, not from ", starts[0], " to ", starts[requests]);
  require(std::is_sorted(starts, starts + requests + 1), "query_starts must not decrease");
}

}  // namespace backend_plugin
