// What the attention op hands to its kernels.
//
// A row is one query head of one token. Keys are visited in tiles, and tiles in segments, both
// aligned to absolute positions. Each segment is summed on its own and the segments are merged
// left to right. That order is the same for any batch, chunking and thread count, and so is the
// result, bit for bit.
#pragma once

#include "common/head_tensor.h"
#include "kv_cache/layout.h"

namespace backend_plugin {

constexpr int kTileTokens = 64;
constexpr int kSegmentTokens = 512;
constexpr int kMaxBlockRows = 128;
constexpr int kMaxLanes = 16;

struct AttentionProblem {
  HeadTensor query;
  HeadTensor out;
  PagedCache cache;
  int group;   // query heads per KV head
  int window;  // tokens that a row sees, itself included
  float scale;
  float soft_cap;             // 0 for none
  const float* sinks;         // per query head, or null
  const float* alibi_slopes;  // per query head, or null
  // Floats in one row's running sums: the padded values, then kMaxLanes each for the total
  // weight and the exponent that both are relative to.
  int state_size;
};

// Rows of one request that share a KV head, numbered token by token.
struct RowBlock {
  const int32_t* block_table;
  int64_t first_token;  // of the request, in `query`
  int first_position;   // of that token
  int kv_head;
  int first_row;
  int rows;
  int first_segment;  // the segments that any of the rows sees
  int end_segment;
  float* partials;  // [segment][row][state_size] if several tasks share the block, else null
};

struct AttentionTask {
  const RowBlock* block;
  int first_segment;
  int end_segment;
};

}  // namespace backend_plugin
