// The ops paged_attention, lookahead_attention and latent_attention.
#include <cmath>

#include "attention/batch.h"
#include "ops.h"

namespace backend_plugin {
namespace {

const float* per_head(const char* name, const OptionalTensor& tensor, int64_t heads) {
  if (!tensor) return nullptr;
  require_tensor(name, *tensor, DType::kFloat32, {heads});
  return tensor->as<float>();
}

const int32_t* checked_lookahead(const Tensor& tensor, int64_t tokens,
                                 const std::vector<Request>& requests) {
  require_tensor("lookahead", tensor, DType::kInt32, {tokens});
  for (const Request& request : requests) {
    const int32_t* ahead = tensor.as<int32_t>() + request.first_token;
    for (int index = 0; index < request.tokens; ++index) {
      require(ahead[index] >= 0 && ahead[index] < request.tokens - index,
              "lookahead must be from 0 to the ", request.tokens - index - 1,
              " tokens that follow in the request, not ", ahead[index]);
      require(index == 0 || ahead[index] >= ahead[index - 1] - 1,
              "lookahead must let a token see as far as the token before it does");
    }
  }
  return tensor.as<int32_t>();
}

void attend(const Tensor& out, const Tensor& query, const PagedCache& cache,
            const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
            double scale, int64_t window, double soft_cap, const OptionalTensor& sinks,
            const OptionalTensor& alibi_slopes, const OptionalTensor& lookahead = std::nullopt) {
  AttentionProblem problem = describe_attention(out, query, cache, scale);
  problem.window = checked_window(window);
  require(soft_cap >= 0 && std::isfinite(soft_cap),
          "soft_cap must be positive, or 0 for none, not ", soft_cap);
  problem.soft_cap = static_cast<float>(soft_cap);
  problem.sinks = per_head("sinks", sinks, query.sizes[1]);
  problem.alibi_slopes = per_head("alibi_slopes", alibi_slopes, query.sizes[1]);
  const auto requests =
      read_requests(cache, problem.window, query.sizes[0], block_table, query_starts, seq_lens);
  if (lookahead) problem.lookahead = checked_lookahead(*lookahead, query.sizes[0], requests);
  run_attention(problem, requests, query.dtype);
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

void lookahead_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                         const Tensor& lookahead, const Tensor& block_table,
                         const Tensor& query_starts, const Tensor& seq_lens, double scale,
                         int64_t window, double soft_cap, const OptionalTensor& sinks,
                         const OptionalTensor& alibi_slopes) {
  require_query_and_out(query, out);
  attend(out, query, describe_cache(cache, query.dtype, query.sizes[2], out.sizes[2]), block_table,
         query_starts, seq_lens, scale, window, soft_cap, sinks, alibi_slopes, lookahead);
}

void latent_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                      const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
                      double scale) {
  require_query_and_out(query, out);
  attend(out, query, describe_latent_cache(cache, query.dtype, query.sizes[2], out.sizes[2]),
         block_table, query_starts, seq_lens, scale, 0, 0.0, std::nullopt, std::nullopt);
}

}  // namespace backend_plugin
