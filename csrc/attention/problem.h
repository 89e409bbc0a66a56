// The description of an attention call that the op hands to its kernels.
//
// A row is one query head of one token. Keys are visited in tiles, and tiles are grouped in
// segments. Both are aligned to absolute positions in the sequence. Each segment is summed on its
// own, and the segments are merged from left to right. That order is the same for any batch,
// chunked prefill and thread count, so the result has the same bits.
#pragma once

#include "common/head_tensor.h"
#include "kv_cache/layout.h"

namespace backend_plugin {

// With heads of 128 in bfloat16, a tile's keys take 16 KiB, which is half of a typical L1 cache.
constexpr int kTileTokens = 64;
// A segment is the smallest piece of a sequence that a thread can take, and threads that share a
// sequence store a result for each. Up to this position a segment is one tile, so that even a short
// context divides among many threads. Later ones are longer, which keeps those results few.
constexpr int kShortSegmentsEnd = 8192, kShortSegments = kShortSegmentsEnd / kTileTokens;
constexpr int kLongSegmentTokens = 512;

// These two are static, because each instruction set needs its own copy.
static constexpr int segment_at(int position) {
  return position < kShortSegmentsEnd
             ? position / kTileTokens
             : kShortSegments + (position - kShortSegmentsEnd) / kLongSegmentTokens;
}

static constexpr int start_of(int segment) {
  return segment < kShortSegments
             ? segment * kTileTokens
             : kShortSegmentsEnd + (segment - kShortSegments) * kLongSegmentTokens;
}

// Threads divide the merging of a row's segments in runs of this many values.
constexpr int kMergeColumns = 64;
// The most rows in a RowBlock. With heads of 128, their two sets of running sums take 160 KiB,
// which stays in the L2 cache.
constexpr int kMaxBlockRows = 128;
// The lanes of the widest instruction set. Buffers are padded to this, whichever set is in use.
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
  const int32_t* lookahead;   // per token, the later keys that it also sees; or null
  // The number of floats in one row's running softmax. They are the padded values, then kMaxLanes
  // for the total weight, and kMaxLanes for the exponent that scales both.
  int state_size;
};

// A run of one request's rows that share a KV head, and so read the same keys. Rows are numbered
// token by token.
struct RowBlock {
  const int32_t* block_table;
  int64_t first_token;  // of the request, in `query`
  int first_position;   // of that token
  int kv_head;
  int first_row;
  int rows;
  int first_segment;  // the segments that any of the rows sees
  int end_segment;
  // These two are for a block that several tasks share. `partials` is [result][row][state_size].
  // The first result is that of the first task, and then each segment from `first_shared` on has
  // one.
  int first_shared = 0;
  float* partials = nullptr;
};

struct AttentionTask {
  const RowBlock* block;
  int first_segment;
  int end_segment;
};

}  // namespace backend_plugin
