// Divides a batch's attention into tasks that keep every thread busy.
#pragma once

#include <vector>

#include "attention/problem.h"

namespace backend_plugin {

struct Request {
  const int32_t* block_table;
  int64_t first_token;
  int tokens;
  int seq_len;
};

struct AttentionSchedule {
  std::vector<RowBlock> blocks;
  std::vector<AttentionTask> tasks;  // in running order; they point into `blocks`
  int threads;
  // The rows of the blocks that several tasks share, and the number of their partial results.
  std::vector<std::pair<const RowBlock*, int>> shared_rows;
  int64_t partial_rows;
};

// Returns the position of the first key that the token at `position` attends to.
int first_visible(int position, int window);

AttentionSchedule schedule_attention(const AttentionProblem& problem,
                                     const std::vector<Request>& requests);

}  // namespace backend_plugin
