#include "attention/schedule.h"

#include <algorithm>

#include "common/parallel.h"
#include "common/scratch.h"

namespace backend_plugin {
namespace {

// With this many tasks for each thread, an uneven finish costs at most about a quarter of the time.
constexpr int kTasksPerThread = 4;
// Smaller blocks would read each key too often. At this size, reading adds a quarter to the cost
// (see kRowsPerRead).
constexpr int kMinBlockRows = 32;
// Threads can share a block by taking different segments, as in flash decoding. They then store a
// partial result for each row and segment. Up to this many rows per request and KV head, those are
// smaller than the keys and values that they sum up: 160 KiB against 256 KiB for heads of 128.
constexpr int kMaxSharedRows = 256;
// Reading a key from memory takes about as long as multiplying it with this many rows.
constexpr int kRowsPerRead = 8;
// Less work than this, in rows times keys times head size, takes so few microseconds that it runs
// on the calling thread.
constexpr int64_t kMinParallelWork = 1 << 18;

// Larger blocks reuse each key more, so this returns the largest that still gives enough tasks.
int choose_block_rows(const AttentionProblem& problem, const std::vector<Request>& requests,
                      int threads) {
  int rows = kMaxBlockRows;
  for (; rows > kMinBlockRows; rows /= 2) {
    int64_t blocks = 0;
    for (const Request& request : requests)
      blocks += ceil_div(request.tokens * problem.group, rows);
    if (blocks * problem.cache.kv_heads >= threads * kTasksPerThread) break;
  }
  return rows;
}

struct Weighed {
  int64_t cost;
  AttentionTask task;
  bool shareable;
};

int64_t partial_floats(const AttentionProblem& problem, const RowBlock& block) {
  return int64_t{block.end_segment - block.first_segment} * block.rows * problem.state_size;
}

// Cuts each task that costs more than `limit` into runs of segments.
void share_heavy_tasks(const AttentionProblem& problem, int64_t limit,
                       std::vector<RowBlock>& blocks, std::vector<Weighed>& work) {
  std::vector<size_t> heavy;
  int64_t floats = 0;
  for (size_t index = 0; index < blocks.size(); ++index) {
    if (!work[index].shareable || work[index].cost <= limit) continue;
    heavy.push_back(index);
    floats += partial_floats(problem, blocks[index]);
  }
  if (heavy.empty()) return;
  auto* partials = static_cast<float*>(thread_scratch(Scratch::kShared, floats * sizeof(float)));
  for (size_t index : heavy) {
    RowBlock& block = blocks[index];
    block.partials = partials;
    partials += partial_floats(problem, block);
    const int64_t cost = work[index].cost, segments = block.end_segment - block.first_segment;
    const int64_t pieces = std::min(segments, ceil_div(cost, limit));
    const auto boundary = [&](int64_t piece) {
      return block.first_segment + static_cast<int>(segments * piece / pieces);
    };
    work[index] = {cost / pieces, {&block, boundary(0), boundary(1)}, false};
    for (int64_t piece = 1; piece < pieces; ++piece) {
      work.push_back({cost / pieces, {&block, boundary(piece), boundary(piece + 1)}, false});
    }
  }
}

}  // namespace

int first_visible(int position, int window) { return std::max(0, position - window + 1); }

AttentionSchedule schedule_attention(const AttentionProblem& problem,
                                     const std::vector<Request>& requests) {
  AttentionSchedule schedule{{}, {}, thread_count()};
  const int block_rows = choose_block_rows(problem, requests, schedule.threads);
  std::vector<Weighed> work;
  int64_t total_cost = 0;
  for (const Request& request : requests) {
    const int rows = request.tokens * problem.group, position = request.seq_len - request.tokens;
    for (int kv_head = 0; kv_head < problem.cache.kv_heads; ++kv_head) {
      for (int row = 0; row < rows; row += block_rows) {
        const int count = std::min(block_rows, rows - row);
        const int begin = first_visible(position + row / problem.group, problem.window);
        const int last = (row + count - 1) / problem.group;
        const int ahead = problem.lookahead ? problem.lookahead[request.first_token + last] : 0;
        const int end = position + last + 1 + ahead;
        const int first_segment = begin / kSegmentTokens;
        const int end_segment = static_cast<int>(ceil_div(end, kSegmentTokens));
        schedule.blocks.push_back({request.block_table, request.first_token, position, kv_head, row,
                                   count, first_segment, end_segment, nullptr});
        const int64_t cost = ceil_div(end - begin, kTileTokens) * (count + kRowsPerRead);
        const bool shareable = rows <= kMaxSharedRows && end_segment - first_segment > 1;
        work.push_back({cost, {nullptr, first_segment, end_segment}, shareable});
        total_cost += cost;
      }
    }
  }
  for (size_t index = 0; index < work.size(); ++index) {
    work[index].task.block = &schedule.blocks[index];
  }

  if (total_cost * kTileTokens * problem.cache.head_size < kMinParallelWork) schedule.threads = 1;
  if (schedule.threads > 1) {
    const int64_t limit = ceil_div(total_cost, schedule.threads * kTasksPerThread);
    share_heavy_tasks(problem, limit, schedule.blocks, work);
    // Costly tasks go first, so that cheap ones even out the threads at the end. Tasks below an
    // eighth of the limit keep their order, in which neighbours read the same keys.
    const auto light = std::stable_partition(
        work.begin(), work.end(), [&](const Weighed& item) { return item.cost * 8 > limit; });
    std::stable_sort(work.begin(), light,
                     [](const Weighed& a, const Weighed& b) { return a.cost > b.cost; });
  }
  schedule.tasks.reserve(work.size());
  for (const Weighed& item : work) schedule.tasks.push_back(item.task);
  return schedule;
}

}  // namespace backend_plugin
