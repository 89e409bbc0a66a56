#include "common/parallel.h"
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

}  // namespace

void rotary_embedding(const Tensor& position_tensor, const Tensor& query, const OptionalTensor& key,
                      const Tensor& cos_sin, int64_t head_size, bool neox_style) {
  require_floating("query", query);
  require_tensor("positions", position_tensor, DType::kInt64, {kAnySize});
  require_tensor("cos_sin", cos_sin, query.dtype, {kAnySize, kAnySize});
  const int64_t tokens = position_tensor.sizes[0], rotary_size = cos_sin.sizes[1];
  require(rotary_size > 0 && rotary_size % 2 == 0 && rotary_size <= head_size,
          "cos_sin's rows must have an even size up to the head size ", head_size, ", not ",
          rotary_size);
  const Heads parts[] = {
      describe_heads("query", query, query.dtype, tokens, head_size),
      key ? describe_heads("key", *key, query.dtype, tokens, head_size) : Heads{}};
  const int64_t* positions = position_tensor.as<int64_t>();
  for (int64_t token = 0; token < tokens; ++token) {
    require(positions[token] >= 0 && positions[token] < cos_sin.sizes[0], "position ",
            positions[token], " is outside cos_sin's ", cos_sin.sizes[0], " rows");
  }

  const auto rotate = kernels_for(query.dtype).rotate_head;
  parallel_for(tokens, (parts[0].count + parts[1].count) * rotary_size, [&](int64_t token) {
    const char* angles = cos_sin.row(positions[token]);
    for (const Heads& part : parts) {
      for (int64_t head = 0; head < part.count; ++head) {
        rotate(part.tensor->at(token * part.tensor->strides[0] + head * part.stride), angles,
               rotary_size, neox_style);
      }
    }
  });
}

}  // namespace backend_plugin
