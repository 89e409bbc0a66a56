#include "kv_cache/layout.h"

#include "common/tensor.h"

namespace backend_plugin {
namespace {

PagedCache describe(const Tensor& cache, DType dtype, int64_t head_size, int64_t value_size,
                    int64_t stored_value_size) {
  // These limits are far above any model's, and keep the offsets within a panel inside an int.
  constexpr int64_t kMaxHeadSize = 4096, kMaxCount = 1 << 20;
  require(head_size > 0 && head_size % 2 == 0 && head_size <= kMaxHeadSize,
          "the head size must be even and at most ", kMaxHeadSize, ", not ", head_size);
  require(value_size > 0 && value_size <= kMaxHeadSize, "the value size must be from 1 to ",
          kMaxHeadSize, ", not ", value_size);
  const bool rounded = cache.dtype == DType::kInt8;
  const int64_t elements = head_size + stored_value_size;
  const int64_t token_size = elements + (rounded ? 2 * sizeof(float) : 0);
  require_tensor("cache", cache, rounded ? DType::kInt8 : dtype,
                 {kAnySize, kAnySize, kAnySize, token_size});
  const int64_t kv_heads = cache.sizes[1], block_size = cache.sizes[2];
  require(kv_heads > 0 && kv_heads <= kMaxCount, "cache must have from 1 to ", kMaxCount,
          " heads, not ", kv_heads);
  require(block_size > 0 && block_size % kPanelTokens == 0 && block_size <= kMaxCount,
          "the block size must be a multiple of ", kPanelTokens, " up to ", kMaxCount, ", not ",
          block_size);
  require(cache.strides[2] == token_size, "cache must be contiguous in its last two dimensions");
  const int64_t bytes = cache.element_bytes();
  return {cache.as<char>(),
          cache.sizes[0],
          cache.strides[0] * bytes,
          cache.strides[1] * bytes,
          kPanelTokens * token_size * bytes,
          static_cast<int>(kv_heads),
          static_cast<int>(block_size),
          static_cast<int>(head_size),
          static_cast<int>(value_size),
          static_cast<int>(stored_value_size),
          rounded ? static_cast<int>(kPanelTokens * elements) : 0};
}

}  // namespace

PagedCache describe_cache(const Tensor& cache, DType dtype, int64_t head_size, int64_t value_size) {
  return describe(cache, dtype, head_size, value_size, value_size);
}

PagedCache describe_latent_cache(const Tensor& cache, DType dtype, int64_t head_size,
                                 int64_t value_size) {
  require(value_size <= head_size, "the value size must be at most the latent's ", head_size,
          ", not ", value_size);
  require_tensor("cache", cache, dtype, {kAnySize, 1, kAnySize, head_size});
  return describe(cache, dtype, head_size, value_size, 0);
}

}  // namespace backend_plugin
