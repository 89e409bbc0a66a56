// What all attention ops share: they check a batch, and then run its tasks on all threads.
#pragma once

#include "attention/schedule.h"
#include "common/tensor.h"

namespace backend_plugin {

// Below this limit, a position, a row number and the sum of two of them all fit in an int.
constexpr int kMaxPosition = 1 << 30;

void require_query_and_out(const Tensor& query, const Tensor& out);

// Turns an op's argument, which is 0 for none, into the window that kernels take.
int checked_window(int64_t window);

// Describes plain causal attention, whose window is kMaxPosition.
AttentionProblem describe_attention(const Tensor& out, const Tensor& query, const PagedCache& cache,
                                    double scale);

// Returns the requests that have tokens, after checking every block that they will read.
std::vector<Request> read_requests(const PagedCache& cache, int window, int64_t tokens,
                                   const Tensor& block_table, const Tensor& query_starts,
                                   const Tensor& seq_lens);

void run_attention(const AttentionProblem& problem, const std::vector<Request>& requests,
                   DType dtype);

}  // namespace backend_plugin
