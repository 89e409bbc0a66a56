// The layout of one head's share of a KV cache block, which docs/kv-cache.md draws.
//
// It is a run of panels. A panel holds 16 tokens, with their values first and then their keys:
//
//   values  [16 / pack][value_size][pack]
//   keys    [head_size / pack][16][pack]
//
// `pack` is 2 for bfloat16, whose dot instructions consume pairs, and 1 otherwise. In both of
// attention's products the summed index is outermost, so each lane of a vector holds a result of
// its own and no horizontal add is needed. Values come first, so that a vector that reads past
// their end stays inside the panel.
//
// An 8-bit cache has a float32 scale for each token's key, and one for its value. The 16 key scales
// and then the 16 value scales follow the keys.
//
// A latent cache stores keys only. A token's values are the first elements of its key.
#pragma once

#include "common/dtype.h"

namespace backend_plugin {

// The scores of 16 tokens fill one AVX-512 vector, and this is also vLLM's usual block size.
constexpr int kPanelTokens = 16;

struct PagedCache {
  char* data;
  int64_t blocks;
  int64_t block_bytes;  // between blocks
  int64_t head_bytes;   // between heads
  int64_t panel_bytes;
  int kv_heads;
  int block_size;
  int head_size;
  int value_size;
  int stored_value_size;  // 0 in a latent cache
  int scales_offset;      // in a panel; 0 unless the cache has 8 bits
};

struct Tensor;

// Checks that `cache` is [blocks, kv_heads, block_size, head_size + value_size]. An int8 cache has
// 8 more bytes in its last dimension, for the two scales.
PagedCache describe_cache(const Tensor& cache, DType dtype, int64_t head_size, int64_t value_size);

// Checks that `cache` is [blocks, 1, block_size, head_size].
PagedCache describe_latent_cache(const Tensor& cache, DType dtype, int64_t head_size,
                                 int64_t value_size);

}  // namespace backend_plugin
