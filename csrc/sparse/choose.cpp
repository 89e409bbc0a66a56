// The op choose_keys, which scores every key that a token can see and keeps the best.
#include <cmath>
#include <functional>
#include <numeric>

#include "attention/batch.h"
#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// A task stages its token's query again, which costs about as much as scoring 16 keys.
constexpr int kKeysPerTask = 16 * kTileTokens;
// Tokens are scored in rounds, whose scores take about 16 MiB. That bounds the memory of a long
// prompt, and still leaves thousands of tasks in a round.
constexpr int64_t kScoresPerRound = 1 << 22;
// Far above any model's, and keeps the size of a staged query inside an int.
constexpr int64_t kMaxHeads = 1 << 12;

// A token that sees more keys than it may choose.
struct Chooser {
  const int32_t* block_table;
  int64_t token;
  int keys;
  int64_t first_score;  // in its round
};

// Writes the positions of the `count` highest scores in ascending order. Among equal scores the
// earliest win, and a NaN counts as minus infinity.
void keep_best(int32_t* chosen, int count, float* scores, int keys) {
  auto* ranked = static_cast<float*>(thread_scratch(Scratch::kKernel, keys * sizeof(float)));
  for (int key = 0; key < keys; ++key) {
    ranked[key] = scores[key] = std::isnan(scores[key]) ? -INFINITY : scores[key];
  }
  std::nth_element(ranked, ranked + count - 1, ranked + keys, std::greater<float>());
  const float lowest = ranked[count - 1];
  auto ties = std::count(ranked, ranked + count, lowest);
  for (int key = 0; key < keys; ++key) {
    if (scores[key] > lowest || (scores[key] == lowest && ties-- > 0)) *chosen++ = key;
  }
}

void run_round(const IndexProblem& problem, const Kernels& kernels, const Tensor& chosen,
               const std::vector<Chooser>& round, int64_t score_count) {
  auto* scores = static_cast<float*>(thread_scratch(Scratch::kShared, score_count * sizeof(float)));
  std::vector<IndexTask> tasks;
  for (const Chooser& one : round) {
    for (int first = 0; first < one.keys; first += kKeysPerTask) {
      tasks.push_back({one.block_table, one.token, first, std::min(first + kKeysPerTask, one.keys),
                       scores + one.first_score});
    }
  }
  parallel_queue(static_cast<int64_t>(tasks.size()), thread_count(),
                 [&](int64_t index) { kernels.score_index(problem, tasks[index]); });
  parallel_queue(static_cast<int64_t>(round.size()), thread_count(), [&](int64_t index) {
    const Chooser& one = round[index];
    keep_best(reinterpret_cast<int32_t*>(chosen.row(one.token)), static_cast<int>(chosen.sizes[1]),
              scores + one.first_score, one.keys);
  });
}

}  // namespace

void choose_keys(const Tensor& chosen, const Tensor& query, const Tensor& weights,
                 const Tensor& cache, const Tensor& block_table, const Tensor& query_starts,
                 const Tensor& seq_lens) {
  require_floating("query", query);
  require_tensor("query", query, query.dtype, {kAnySize, kAnySize, kAnySize});
  const int64_t tokens = query.sizes[0], heads = query.sizes[1], size = query.sizes[2];
  require(heads > 0 && heads <= kMaxHeads, "query must have from 1 to ", kMaxHeads, " heads, not ",
          heads);
  require_tensor("weights", weights, query.dtype, {tokens, heads});
  require_tensor("chosen", chosen, DType::kInt32, {tokens, kAnySize});
  const int64_t count = chosen.sizes[1];
  require(count > 0, "chosen must have room for at least one key");
  const IndexProblem problem{heads_of(query),
                             {weights.data, weights.strides[0], 1},
                             describe_latent_cache(cache, query.dtype, size, size),
                             static_cast<int>(heads)};
  const Kernels& kernels = kernels_for(query.dtype);

  std::vector<Chooser> round;
  int64_t score_count = 0;
  for (const Request& request :
       read_requests(problem.cache, kMaxPosition, tokens, block_table, query_starts, seq_lens)) {
    for (int index = 0; index < request.tokens; ++index) {
      const int64_t token = request.first_token + index;
      const int keys = request.seq_len - request.tokens + index + 1;
      if (keys <= count) {
        auto* row = reinterpret_cast<int32_t*>(chosen.row(token));
        std::iota(row, row + keys, 0);
        std::fill(row + keys, row + count, kNoKey);
        continue;
      }
      round.push_back({request.block_table, token, keys, score_count});
      score_count += ceil_div(keys, kTileTokens) * kTileTokens;
      if (score_count < kScoresPerRound) continue;
      run_round(problem, kernels, chosen, round, score_count);
      round.clear();
      score_count = 0;
    }
  }
  if (!round.empty()) run_round(problem, kernels, chosen, round, score_count);
}

}  // namespace backend_plugin
