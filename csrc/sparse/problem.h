// The description of a choose_keys call that the op hands to its kernel.
#pragma once

#include "attention/problem.h"

namespace backend_plugin {

// Fills the end of a token's row of `chosen`, if the token has fewer keys than the row has places.
constexpr int32_t kNoKey = -1;

struct IndexProblem {
  HeadTensor query;
  HeadTensor weights;  // one number for each head
  PagedCache cache;
  int heads;
};

// One token's scores for a range of its keys, which begins at a whole tile.
struct IndexTask {
  const int32_t* block_table;
  int64_t token;
  int first_key;
  int end_key;
  float* scores;  // by position, with room for whole tiles
};

}  // namespace backend_plugin
