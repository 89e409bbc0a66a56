#include "attention/batch.h"

#include <cmath>

#include "common/parallel.h"
#include "dispatch/kernels.h"

namespace backend_plugin {
namespace {

void require_owned_blocks(const PagedCache& cache, int window, const Request& request) {
  const int begin = first_visible(request.seq_len - request.tokens, window);
  for (int column = begin / cache.block_size; column * cache.block_size < request.seq_len;
       ++column) {
    const int32_t block = request.block_table[column];
    require(block >= 0 && block < cache.blocks, "block id ", block, " is outside the cache's ",
            cache.blocks, " blocks");
  }
}

}  // namespace

void require_query_and_out(const Tensor& query, const Tensor& out) {
  require_floating("query", query);
  require_tensor("query", query, query.dtype, {kAnySize, kAnySize, kAnySize});
  require_tensor("out", out, query.dtype, {query.sizes[0], query.sizes[1], kAnySize});
}

int checked_window(int64_t window) {
  require(window >= 0, "window must be positive, or 0 for none, not ", window);
  return window > 0 && window < kMaxPosition ? static_cast<int>(window) : kMaxPosition;
}

AttentionProblem describe_attention(const Tensor& out, const Tensor& query, const PagedCache& cache,
                                    double scale) {
  const int64_t heads = query.sizes[1];
  require(heads > 0 && heads % cache.kv_heads == 0, "the ", heads,
          " query heads must be a multiple of the cache's ", cache.kv_heads, " heads");
  require(query.rows() <= kMaxPosition, "query may hold at most ", kMaxPosition, " rows");
  require(std::isfinite(scale), "scale must be finite, not ", scale);
  const int padded_values = (cache.value_size + kMaxLanes - 1) / kMaxLanes * kMaxLanes;
  AttentionProblem problem{};
  problem.query = heads_of(query);
  problem.out = heads_of(out);
  problem.cache = cache;
  problem.group = static_cast<int>(heads / cache.kv_heads);
  problem.window = kMaxPosition;
  problem.scale = static_cast<float>(scale);
  problem.state_size = padded_values + 2 * kMaxLanes;
  return problem;
}

std::vector<Request> read_requests(const PagedCache& cache, int window, int64_t tokens,
                                   const Tensor& block_table, const Tensor& query_starts,
                                   const Tensor& seq_lens) {
  require_tensor("seq_lens", seq_lens, DType::kInt32, {kAnySize});
  const int64_t count = seq_lens.sizes[0];
  require_query_starts(query_starts, count, tokens);
  require_tensor("block_table", block_table, DType::kInt32, {count, kAnySize});
  const int32_t* starts = query_starts.as<int32_t>();
  const int64_t capacity = std::min<int64_t>(block_table.sizes[1] * cache.block_size, kMaxPosition);

  std::vector<Request> requests;
  requests.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    const Request request{block_table.as<int32_t>() + index * block_table.strides[0], starts[index],
                          starts[index + 1] - starts[index], seq_lens.as<int32_t>()[index]};
    require(request.seq_len >= request.tokens && request.seq_len <= capacity, "seq_lens[", index,
            "] must be from the request's ", request.tokens, " query tokens to the ", capacity,
            " that its block table holds, not ", request.seq_len);
    if (request.tokens == 0) continue;
    require_owned_blocks(cache, window, request);
    requests.push_back(request);
  }
  return requests;
}

void run_attention(const AttentionProblem& problem, const std::vector<Request>& requests,
                   DType dtype) {
  const AttentionSchedule schedule = schedule_attention(problem, requests);
  const Kernels& kernels = kernels_for(dtype);
  parallel_queue(static_cast<int64_t>(schedule.tasks.size()), schedule.threads,
                 [&](int64_t index) { kernels.attend(problem, schedule.tasks[index]); });
  const int64_t runs = ceil_div(problem.cache.value_size, kMergeColumns);
  const int64_t count = static_cast<int64_t>(schedule.shared_rows.size());
  // The partial results are in other cores' caches, and take several times as long as a usual read.
  const int64_t cost = 4 * kMergeColumns * schedule.partial_rows / std::max<int64_t>(count, 1);
  parallel_for(count * runs, cost, [&](int64_t index) {
    const auto [block, row] = schedule.shared_rows[index / runs];
    kernels.merge_attention(problem, *block, row, static_cast<int>(index % runs) * kMergeColumns);
  });
}

}  // namespace backend_plugin
