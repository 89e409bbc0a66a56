// The ops paged_attention and latent_attention. Each checks the batch, and then runs its tasks on
// all threads.
#include <cmath>

#include "attention/schedule.h"
#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// Below this limit, a position, a row number and the sum of two of them all fit in an int.
constexpr int kMaxPosition = 1 << 30;

const float* per_head(const char* name, const OptionalTensor& tensor, int64_t heads) {
  if (!tensor) return nullptr;
  require_tensor(name, *tensor, DType::kFloat32, {heads});
  return tensor->as<float>();
}

void require_owned_blocks(const AttentionProblem& problem, const Request& request) {
  const PagedCache& cache = problem.cache;
  const int begin = first_visible(request.seq_len - request.tokens, problem.window);
  for (int column = begin / cache.block_size; column * cache.block_size < request.seq_len;
       ++column) {
    const int32_t block = request.block_table[column];
    require(block >= 0 && block < cache.blocks, "block id ", block, " is outside the cache's ",
            cache.blocks, " blocks");
  }
}

std::vector<Request> read_requests(const AttentionProblem& problem, int64_t tokens,
                                   const Tensor& block_table, const Tensor& query_starts,
                                   const Tensor& seq_lens) {
  require_tensor("seq_lens", seq_lens, DType::kInt32, {kAnySize});
  const int64_t count = seq_lens.sizes[0];
  require_query_starts(query_starts, count, tokens);
  require_tensor("block_table", block_table, DType::kInt32, {count, kAnySize});
  const int32_t* starts = query_starts.as<int32_t>();
  const int64_t capacity =
      std::min<int64_t>(block_table.sizes[1] * problem.cache.block_size, kMaxPosition);

  std::vector<Request> requests;
  requests.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    const Request request{block_table.as<int32_t>() + index * block_table.strides[0], starts[index],
                          starts[index + 1] - starts[index], seq_lens.as<int32_t>()[index]};
    require(request.seq_len >= request.tokens && request.seq_len <= capacity, "seq_lens[", index,
            "] must be from the request's ", request.tokens, " query tokens to the ", capacity,
            " that its block table holds, not ", request.seq_len);
    if (request.tokens == 0) continue;
    require_owned_blocks(problem, request);
    requests.push_back(request);
  }
  return requests;
}

void run(const AttentionProblem& problem, const AttentionSchedule& schedule,
         const Kernels& kernels) {
  std::vector<std::atomic<int>> segments_done(schedule.blocks.size());
  parallel_queue(static_cast<int64_t>(schedule.tasks.size()), schedule.threads, [&](int64_t index) {
    const AttentionTask& task = schedule.tasks[index];
    const RowBlock& block = *task.block;
    kernels.attend(problem, task);
    if (block.partials == nullptr) return;
    // The thread that finishes the last segment of a shared block merges the results, so the
    // threads need no barrier.
    const int done = segments_done[&block - schedule.blocks.data()] +=
        task.end_segment - task.first_segment;
    if (done == block.end_segment - block.first_segment) kernels.merge_attention(problem, block);
  });
}

void require_query_and_out(const Tensor& query, const Tensor& out) {
  require_floating("query", query);
  require_tensor("query", query, query.dtype, {kAnySize, kAnySize, kAnySize});
  require_tensor("out", out, query.dtype, {query.sizes[0], query.sizes[1], kAnySize});
}

void attend(const Tensor& out, const Tensor& query, const PagedCache& cache,
            const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
            double scale, int64_t window, double soft_cap, const OptionalTensor& sinks,
            const OptionalTensor& alibi_slopes) {
  const int64_t tokens = query.sizes[0], heads = query.sizes[1];
  require(heads > 0 && heads % cache.kv_heads == 0, "the ", heads,
          " query heads must be a multiple of the cache's ", cache.kv_heads, " heads");
  require(query.rows() <= kMaxPosition, "query may hold at most ", kMaxPosition, " rows");
  require(std::isfinite(scale), "scale must be finite, not ", scale);
  require(window >= 0, "window must be positive, or 0 for none, not ", window);
  require(soft_cap >= 0 && std::isfinite(soft_cap),
          "soft_cap must be positive, or 0 for none, not ", soft_cap);

  const int padded_values = (cache.value_size + kMaxLanes - 1) / kMaxLanes * kMaxLanes;
  const AttentionProblem problem{
      heads_of(query),
      heads_of(out),
      cache,
      static_cast<int>(heads / cache.kv_heads),
      window == 0 || window > kMaxPosition ? kMaxPosition : static_cast<int>(window),
      static_cast<float>(scale),
      static_cast<float>(soft_cap),
      per_head("sinks", sinks, heads),
      per_head("alibi_slopes", alibi_slopes, heads),
      padded_values + 2 * kMaxLanes};
  const auto requests = read_requests(problem, tokens, block_table, query_starts, seq_lens);
  run(problem, schedule_attention(problem, requests), kernels_for(query.dtype));
}

}  // namespace

void paged_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                     const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
                     double scale, int64_t window, double soft_cap, const OptionalTensor& sinks,
                     const OptionalTensor& alibi_slopes) {
  require_query_and_out(query, out);
  attend(out, query, describe_cache(cache, query.dtype, query.sizes[2], out.sizes[2]), block_table,
         query_starts, seq_lens, scale, window, soft_cap, sinks, alibi_slopes);
}

void latent_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                      const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
                      double scale) {
  require_query_and_out(query, out);
  attend(out, query, describe_latent_cache(cache, query.dtype, query.sizes[2], out.sizes[2]),
         block_table, query_starts, seq_lens, scale, 0, 0.0, std::nullopt, std::nullopt);
}

}  // namespace backend_plugin
