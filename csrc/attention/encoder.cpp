// The op encoder_attention. It copies the keys and values into a temporary cache, in the layout
// that the kernel of paged attention reads, and then runs that kernel without the causal mask.
#include <numeric>

#include "attention/batch.h"
#include "common/parallel.h"
#include "common/scratch.h"
#include "kv_cache/write.h"
#include "ops.h"

namespace backend_plugin {

void encoder_attention(const Tensor& out, const Tensor& query, const Tensor& key,
                       const Tensor& value, const Tensor& query_starts, double scale,
                       int64_t window) {
  require_query_and_out(query, out);
  const int64_t tokens = query.sizes[0];
  require_tensor("key", key, query.dtype, {tokens, kAnySize, query.sizes[2]});
  require_tensor("value", value, query.dtype, {tokens, key.sizes[1], out.sizes[2]});
  require_tensor("query_starts", query_starts, DType::kInt32, {kAnySize});
  require(query_starts.sizes[0] > 0, "query_starts must not be empty");
  const int64_t sequences = query_starts.sizes[0] - 1;
  require_query_starts(query_starts, sequences, tokens);
  const int32_t* starts = query_starts.as<int32_t>();

  // A block is one panel, and each sequence starts a new one.
  int64_t blocks = 0;
  for (int64_t index = 0; index < sequences; ++index) {
    blocks += ceil_div(starts[index + 1] - starts[index], kPanelTokens);
  }
  // A head's panels are adjacent, so that a task reads one run of memory.
  const int64_t token_size = key.sizes[2] + value.sizes[2], panel_size = kPanelTokens * token_size;
  const int64_t sizes[] = {blocks, key.sizes[1], kPanelTokens, token_size};
  const int64_t strides[] = {panel_size, blocks * panel_size, token_size, 1};
  const PagedCache cache = describe_cache({nullptr, query.dtype, 4, sizes, strides}, query.dtype,
                                          key.sizes[2], value.sizes[2]);
  AttentionProblem problem = describe_attention(out, query, cache, scale);
  problem.window = checked_window(window);
  problem.reach = problem.window - 1;
  problem.cache.data =
      static_cast<char*>(thread_scratch(Scratch::kGathered, cache.kv_heads * cache.head_bytes));

  std::vector<int32_t> table(blocks);
  std::iota(table.begin(), table.end(), 0);
  std::vector<int64_t> slots(tokens);
  std::vector<Request> requests;
  for (int64_t index = 0, block = 0; index < sequences; ++index) {
    const int length = starts[index + 1] - starts[index];
    if (length == 0) continue;
    requests.push_back({table.data() + block, starts[index], length, length});
    std::iota(slots.begin() + starts[index], slots.begin() + starts[index + 1],
              block * kPanelTokens);
    block += ceil_div(length, kPanelTokens);
  }
  write_tokens(problem.cache, query.dtype, tokens, heads_of(key), heads_of(value), slots.data());
  run_attention(problem, requests, query.dtype);
}

}  // namespace backend_plugin
