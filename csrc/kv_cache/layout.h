// The layout of one head's share of a cache block.
//
// It is a run of panels of 16 tokens, each holding its values and then its keys:
//
//   values  [16 / pack][value_size][pack]
//   keys    [head_size / pack][16][pack]
//
// `pack` is 2 for bfloat16, whose dot instructions consume pairs, and 1 otherwise. In both
// products the summed index is outermost, so a vector holds results and needs no horizontal add.
// Values come first so that a vector read past their end stays inside the panel.
//
// An 8-bit cache has a float32 scale for each token's key, and one for its value. The 16 key scales
// and then the 16 value scales follow the keys.
//
// A latent cache stores keys only. A token's values are the first elements of its key.
#pragma once

#include "common/dtype.h"

namespace backend_plugin {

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

// Checks `cache`, of shape [blocks, kv_heads, block_size, head_size + value_size], or int8 with 8
// more in its last dimension.
PagedCache describe_cache(const Tensor& cache, DType dtype, int64_t head_size, int64_t value_size);

// Checks `cache`, of shape [blocks, 1, block_size, head_size].
PagedCache describe_latent_cache(const Tensor& cache, DType dtype, int64_t head_size,
                                 int64_t value_size);

}  // namespace backend_plugin
