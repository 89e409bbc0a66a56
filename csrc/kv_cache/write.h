// Scatters keys and values into the panels of a cache.
#pragma once

#include "common/head_tensor.h"
#include "kv_cache/layout.h"

namespace backend_plugin {

// A token with this slot is not stored.
constexpr int64_t kSkippedSlot = -1;

// Each of the `tokens` slots must lie inside the cache, or be kSkippedSlot.
void write_tokens(const PagedCache& cache, DType dtype, int64_t tokens, const HeadTensor& key,
                  const HeadTensor& value, const int64_t* slots);

}  // namespace backend_plugin
