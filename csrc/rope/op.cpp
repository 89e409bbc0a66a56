#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// A token's heads, given as [tokens, heads * head_size] or [tokens, heads, head_size].
struct Heads {
  const Tensor* tensor = nullptr;
  int64_t count = 0;
  int64_t stride = 0;
};

Heads describe_heads(const char* name, const Tensor& tensor, DType dtype, int64_t tokens,
                     int64_t head_size) {
  if (tensor.rank == 3) {
    require_tensor(name, tensor, dtype, {tokens, kAnySize, head_size});
    return {&tensor, tensor.sizes[1], tensor.strides[1]};
  }
  require_tensor(name, tensor, dtype, {tokens, kAnySize});
  require(tensor.sizes[1] % head_size == 0, name, " must hold whole heads of size ", head_size,
          ", not ", tensor);
  return {&tensor, tensor.sizes[1] / head_size, head_size};
}

void require_positions(const Tensor& positions, const Tensor& cos_sin) {
  for (int64_t axis = 0; axis < positions.rows(); ++axis) {
    const auto* row = reinterpret_cast<const int64_t*>(positions.row(axis));
    for (int64_t token = 0; token < positions.row_size(); ++token) {
      require(row[token] >= 0 && row[token] < cos_sin.sizes[0], "position ", row[token],
              " is outside cos_sin's ", cos_sin.sizes[0], " rows");
    }
  }
}

// angles_of(token) returns that token's cosines and sines, as in a row of `cos_sin`.
template <typename Angles>
void rotate_tokens(const Tensor& positions, const Tensor& query, const OptionalTensor& key,
                   const Tensor& cos_sin, int64_t head_size, bool neox_style,
                   const Angles& angles_of) {
  const int64_t tokens = positions.row_size(), rotary_size = cos_sin.sizes[1];
  require(rotary_size > 0 && rotary_size % 2 == 0 && rotary_size <= head_size,
          "cos_sin's rows must have an even size up to the head size ", head_size, ", not ",
          rotary_size);
  const Heads parts[] = {
      describe_heads("query", query, query.dtype, tokens, head_size),
      key ? describe_heads("key", *key, query.dtype, tokens, head_size) : Heads{}};
  require_positions(positions, cos_sin);

  const auto rotate = kernels_for(query.dtype).rotate_head;
  parallel_for(tokens, (parts[0].count + parts[1].count) * rotary_size, [&](int64_t token) {
    const char* angles = angles_of(token);
    for (const Heads& part : parts) {
      for (int64_t head = 0; head < part.count; ++head) {
        rotate(part.tensor->at(token * part.tensor->strides[0] + head * part.stride), angles,
               rotary_size, neox_style);
      }
    }
  });
}

}  // namespace

void rotary_embedding(const Tensor& positions, const Tensor& query, const OptionalTensor& key,
                      const Tensor& cos_sin, int64_t head_size, bool neox_style) {
  require_floating("query", query);
  require_tensor("positions", positions, DType::kInt64, {kAnySize});
  require_tensor("cos_sin", cos_sin, query.dtype, {kAnySize, kAnySize});
  rotate_tokens(positions, query, key, cos_sin, head_size, neox_style,
                [&](int64_t token) { return cos_sin.row(positions.as<int64_t>()[token]); });
}

void multi_axis_rotary_embedding(const Tensor& positions, const Tensor& axis_tensor,
                                 const Tensor& query, const OptionalTensor& key,
                                 const Tensor& cos_sin, int64_t head_size, bool neox_style) {
  require_floating("query", query);
  require_tensor("positions", positions, DType::kInt64, {kAnySize, kAnySize});
  require_tensor("cos_sin", cos_sin, query.dtype, {kAnySize, kAnySize});
  const int64_t size = cos_sin.sizes[1], bytes = cos_sin.element_bytes();
  require_tensor("axes", axis_tensor, DType::kInt64, {size / 2});
  const int64_t* axes = axis_tensor.as<int64_t>();
  for (int64_t index = 0; index < size / 2; ++index) {
    require(axes[index] >= 0 && axes[index] < positions.sizes[0], "axis ", axes[index],
            " is outside the ", positions.sizes[0], " rows of positions");
  }
  rotate_tokens(positions, query, key, cos_sin, head_size, neox_style, [&](int64_t token) {
    auto* angles = static_cast<char*>(thread_scratch(Scratch::kKernel, size * bytes));
    for (int64_t index = 0; index < size / 2; ++index) {
      const int64_t position = positions.as<int64_t>()[axes[index] * positions.strides[0] + token];
      const char* row = cos_sin.row(position);
      for (const int64_t at : {index * bytes, (index + size / 2) * bytes}) {
        std::copy_n(row + at, bytes, angles + at);
      }
    }
    return angles;
  });
}

}  // namespace backend_plugin
