// The op sparse_latent_attention. It copies each token's chosen latents into a small cache of the
// usual layout, and runs the usual attention kernel on that.
//
// A token that has chosen all of its keys reads the real cache instead. Its keys have the same
// places in both, so the result has the same bits either way.
#include <cstring>
#include <numeric>

#include "attention/batch.h"
#include "common/parallel.h"
#include "common/scratch.h"
#include "ops.h"
#include "sparse/problem.h"

namespace backend_plugin {
namespace {

// A token that leaves out some of its keys.
struct Gatherer {
  const int32_t* block_table;
  int64_t token;
  const int32_t* positions;
  int keys;
};

// Returns how many keys the token at `position` has chosen.
int count_chosen(const int32_t* row, int64_t places, int position) {
  int keys = 0;
  for (; keys < places && row[keys] != kNoKey; ++keys) {
    require(row[keys] > (keys == 0 ? -1 : row[keys - 1]) && row[keys] <= position,
            "chosen must hold ascending positions up to the token's own, ", position, ", not ",
            row[keys]);
  }
  require(keys > 0, "chosen must hold at least one key for each token");
  return keys;
}

// A panel is a stack of lines. Each holds kUnitBytes of every token: one element, or a pair of
// bfloat16.
template <int kUnitBytes>
void gather_panel(char* panel, const PagedCache& cache, const Gatherer& one, int first_key) {
  constexpr int kLineBytes = kPanelTokens * kUnitBytes;
  const char* sources[kPanelTokens];
  for (int place = 0; place < kPanelTokens; ++place) {
    // The last key also fills the spare places, which attention masks.
    const int position = one.positions[std::min(first_key + place, one.keys - 1)];
    sources[place] = cache.data + one.block_table[position / cache.block_size] * cache.block_bytes +
                     position % cache.block_size / kPanelTokens * cache.panel_bytes +
                     position % kPanelTokens * kUnitBytes;
  }
  for (int64_t line = 0, end = cache.panel_bytes; line < end; line += kLineBytes) {
    for (int place = 0; place < kPanelTokens; ++place) {
      std::memcpy(panel + line + place * kUnitBytes, sources[place] + line, kUnitBytes);
    }
  }
}

// The copies are made for one token per thread at a time, since each takes megabytes.
void attend_gathered(AttentionProblem problem, DType dtype, const std::vector<Gatherer>& all) {
  int most_keys = 0;
  for (const Gatherer& one : all) most_keys = std::max(most_keys, one.keys);
  const int64_t panels = ceil_div(most_keys, kPanelTokens), total = all.size();
  const PagedCache source = problem.cache;
  PagedCache& copies = problem.cache;  // with one block for each token
  copies.blocks = std::min<int64_t>(total, thread_count());
  copies.block_size = static_cast<int>(panels * kPanelTokens);
  copies.block_bytes = panels * source.panel_bytes;
  copies.data =
      static_cast<char*>(thread_scratch(Scratch::kGathered, copies.blocks * copies.block_bytes));
  std::vector<int32_t> block_ids(copies.blocks);
  std::iota(block_ids.begin(), block_ids.end(), 0);
  const auto gather = dtype == DType::kFloat16 ? gather_panel<2> : gather_panel<4>;

  std::vector<Request> requests;
  for (int64_t first = 0; first < total; first += copies.blocks) {
    const int64_t count = std::min(copies.blocks, total - first);
    parallel_for(count * panels, kPanelTokens * source.head_size, [&](int64_t index) {
      gather(copies.data + index * source.panel_bytes, source, all[first + index / panels],
             static_cast<int>(index % panels * kPanelTokens));
    });
    requests.clear();
    for (int64_t block = 0; block < count; ++block) {
      requests.push_back({&block_ids[block], all[first + block].token, 1, all[first + block].keys});
    }
    run_attention(problem, requests, dtype);
  }
}

}  // namespace

void sparse_latent_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                             const Tensor& chosen, const Tensor& block_table,
                             const Tensor& query_starts, const Tensor& seq_lens, double scale) {
  require_query_and_out(query, out);
  const int64_t tokens = query.sizes[0];
  const AttentionProblem problem = describe_attention(
      out, query, describe_latent_cache(cache, query.dtype, query.sizes[2], out.sizes[2]), scale);
  require_tensor("chosen", chosen, DType::kInt32, {tokens, kAnySize});

  std::vector<Request> dense;
  std::vector<Gatherer> sparse;
  for (const Request& request :
       read_requests(problem.cache, kMaxPosition, tokens, block_table, query_starts, seq_lens)) {
    const int first_position = request.seq_len - request.tokens;
    int leading = 0;  // tokens that have chosen all of their keys
    for (int index = 0; index < request.tokens; ++index) {
      const int64_t token = request.first_token + index;
      const auto* row = reinterpret_cast<const int32_t*>(chosen.row(token));
      const int keys = count_chosen(row, chosen.sizes[1], first_position + index);
      if (index == leading && keys == first_position + index + 1) {
        ++leading;
      } else {
        sparse.push_back({request.block_table, token, row, keys});
      }
    }
    if (leading > 0) {
      dense.push_back(
          {request.block_table, request.first_token, leading, first_position + leading});
    }
  }
  run_attention(problem, dense, query.dtype);
  if (!sparse.empty()) attend_gathered(problem, query.dtype, sparse);
}

}  // namespace backend_plugin
