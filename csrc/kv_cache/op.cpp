// The ops write_kv_cache and write_latent_cache, which scatter new keys and values into their
// panels.
#include <cstring>

#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "kv_cache/layout.h"
#include "ops.h"

namespace backend_plugin {
namespace {

constexpr int64_t kSkippedSlot = -1;

template <int kBytes, int kPack>
void write_token(const PagedCache& cache, char* panel, int token, const char* key,
                 const char* value) {
  const int head_size = cache.head_size, value_size = cache.stored_value_size;
  char* values = panel + (token / kPack * value_size * kPack + token % kPack) * kBytes;
  for (int index = 0; index < value_size; ++index) {
    std::memcpy(values + index * kPack * kBytes, value + index * kBytes, kBytes);
  }
  char* keys = panel + (kPanelTokens * value_size + token * kPack) * kBytes;
  for (int index = 0; index < head_size; index += kPack) {
    std::memcpy(keys + index * kPanelTokens * kBytes, key + index * kBytes, kPack * kBytes);
  }
}

void write_rounded_token(const PagedCache& cache, DType dtype, char* panel, int token,
                         const char* key, const char* value) {
  const auto round = integer_kernels_for(dtype).round_head;
  auto* keys = static_cast<int8_t*>(
      thread_scratch(Scratch::kKernel, cache.head_size + cache.stored_value_size));
  int8_t* values = keys + cache.head_size;
  const float scales[] = {round(keys, key, cache.head_size),
                          round(values, value, cache.stored_value_size)};
  write_token<1, 1>(cache, panel, token, reinterpret_cast<char*>(keys),
                    reinterpret_cast<char*>(values));
  for (int part = 0; part < 2; ++part) {
    std::memcpy(panel + cache.scales_offset + (part * kPanelTokens + token) * sizeof(float),
                &scales[part], sizeof(float));
  }
}

void write_tokens(const PagedCache& cache, DType dtype, int64_t tokens, const HeadTensor& key,
                  const HeadTensor& value, const Tensor& slot_tensor) {
  require_tensor("slots", slot_tensor, DType::kInt64, {tokens});
  const int64_t* slots = slot_tensor.as<int64_t>();
  const int64_t slot_count = cache.blocks * cache.block_size;
  for (int64_t token = 0; token < tokens; ++token) {
    require(slots[token] >= kSkippedSlot && slots[token] < slot_count, "slot ", slots[token],
            " is outside the cache's ", slot_count, " slots");
  }

  const auto write = dtype == DType::kBFloat16  ? write_token<2, 2>
                     : dtype == DType::kFloat16 ? write_token<2, 1>
                                                : write_token<4, 1>;
  const int64_t bytes = dtype == DType::kFloat32 ? 4 : 2;
  // The work is ordered by head and then by token. Neighbouring tokens share cache lines in a
  // panel, so they should go to the same thread.
  parallel_for(cache.kv_heads * tokens, cache.head_size + cache.stored_value_size,
               [&](int64_t index) {
                 const int64_t head = index / tokens, token = index % tokens, slot = slots[token];
                 if (slot == kSkippedSlot) return;
                 const int offset = static_cast<int>(slot % cache.block_size);
                 char* panel = cache.data + slot / cache.block_size * cache.block_bytes +
                               head * cache.head_bytes + offset / kPanelTokens * cache.panel_bytes;
                 const auto source = [&](const HeadTensor& tensor) {
                   return static_cast<const char*>(tensor.data) +
                          (token * tensor.token_stride + head * tensor.head_stride) * bytes;
                 };
                 const int within = offset % kPanelTokens;
                 if (cache.scales_offset == 0)
                   return write(cache, panel, within, source(key), source(value));
                 write_rounded_token(cache, dtype, panel, within, source(key), source(value));
               });
}

}  // namespace

void write_kv_cache(const Tensor& cache_tensor, const Tensor& key, const Tensor& value,
                    const Tensor& slots) {
  require_floating("key", key);
  require_tensor("key", key, key.dtype, {kAnySize, kAnySize, kAnySize});
  const int64_t tokens = key.sizes[0], heads = key.sizes[1];
  require_tensor("value", value, key.dtype, {tokens, heads, kAnySize});
  const PagedCache cache = describe_cache(cache_tensor, key.dtype, key.sizes[2], value.sizes[2]);
  require(heads == cache.kv_heads, "key has ", heads, " heads, but cache has ", cache.kv_heads);
  write_tokens(cache, key.dtype, tokens, heads_of(key), heads_of(value), slots);
}

void write_latent_cache(const Tensor& cache, const Tensor& latent, const Tensor& slots) {
  require_floating("latent", latent);
  require_tensor("latent", latent, latent.dtype, {kAnySize, kAnySize});
  const int64_t tokens = latent.sizes[0], size = latent.sizes[1];
  const HeadTensor key{latent.data, latent.strides[0], 0};
  write_tokens(describe_latent_cache(cache, latent.dtype, size, size), latent.dtype, tokens, key,
               key, slots);
}

}  // namespace backend_plugin
