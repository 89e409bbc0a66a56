// The description of attention without a cache or a causal mask, as its op hands it to the kernel.
#pragma once

#include "common/head_tensor.h"

namespace backend_plugin {

// A task's queries start at a multiple of this within their sequence. It is a whole number of the
// kernel's passes on every instruction set, so the division into tasks never changes a result.
constexpr int kEncoderQueryGrain = 64;
// The most queries in a task. Copying a tile of keys then costs 1% of multiplying it, and the
// task's queries and sums still fit in the L2 cache.
constexpr int kMaxEncoderQueries = 4 * kEncoderQueryGrain;

struct EncoderProblem {
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor out;
  int head_size;
  int value_size;
  int group;   // query heads per key head
  int window;  // a query sees the keys that are less than this far from it
  float scale;
};

// Some queries of one head of one sequence.
struct EncoderTask {
  int64_t first_token;  // of the sequence
  int length;
  int head;
  int first_query;
  int queries;
};

}  // namespace backend_plugin
