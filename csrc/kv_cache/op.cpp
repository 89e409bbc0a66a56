// write_kv_cache: scatters new keys and values into their panels.
#include <cstring>

#include "common/parallel.h"
#include "kv_cache/layout.h"
#include "ops.h"

namespace backend_plugin {
namespace {

constexpr int64_t kSkippedSlot = -1;

template <int kBytes, int kPack>
void write_token(const PagedCache& cache, char* panel, int token, const char* key,
                 const char* value) {
  const int head_size = cache.head_size, value_size = cache.value_size;
  char* values = panel + (token / kPack * value_size * kPack + token % kPack) * kBytes;
  for (int index = 0; index < value_size; ++index) {
    std::memcpy(values + index * kPack * kBytes, value + index * kBytes, kBytes);
  }
  char* keys = panel + (kPanelTokens * value_size + token * kPack) * kBytes;
  for (int index = 0; index < head_size; index += kPack) {
    std::memcpy(keys + index * kPanelTokens * kBytes, key + index * kBytes, kPack * kBytes);
  }
}

}  // namespace

void write_kv_cache(const Tensor& cache_tensor, const Tensor& key, const Tensor& value,
                    const Tensor& slot_tensor) {
  require_floating("key", key);
  require_tensor("key", key, key.dtype, {kAnySize, kAnySize, kAnySize});
  const int64_t tokens = key.sizes[0], heads = key.sizes[1];
  require_tensor("value", value, key.dtype, {tokens, heads, kAnySize});
  require_tensor("slots", slot_tensor, DType::kInt64, {tokens});
  const PagedCache cache = describe_cache(cache_tensor, key.dtype, key.sizes[2], value.sizes[2]);
  require(heads == cache.kv_heads, "key has ", heads, " heads, but cache has ", cache.kv_heads);

  const int64_t* slots = slot_tensor.as<int64_t>();
  const int64_t slot_count = cache.blocks * cache.block_size;
  for (int64_t token = 0; token < tokens; ++token) {
    require(slots[token] >= kSkippedSlot && slots[token] < slot_count, "slot ", slots[token],
            " is outside the cache's ", slot_count, " slots");
  }

  const auto write = key.dtype == DType::kBFloat16  ? write_token<2, 2>
                     : key.dtype == DType::kFloat16 ? write_token<2, 1>
                                                    : write_token<4, 1>;
  // Head by head: neighbouring tokens share the cache lines of a panel.
  parallel_for(heads * tokens, cache.head_size + cache.value_size, [&](int64_t index) {
    const int64_t head = index / tokens, token = index % tokens, slot = slots[token];
    if (slot == kSkippedSlot) return;
    const int offset = static_cast<int>(slot % cache.block_size);
    char* panel = cache.data + slot / cache.block_size * cache.block_bytes +
                  head * cache.head_bytes + offset / kPanelTokens * cache.panel_bytes;
    write(cache, panel, offset % kPanelTokens,
          key.at(token * key.strides[0] + head * key.strides[1]),
          value.at(token * value.strides[0] + head * value.strides[1]));
  });
}

}  // namespace backend_plugin
