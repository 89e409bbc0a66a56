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
// partial result for each row and segment. A request with more rows than this for a KV head has
// enough blocks without that, and its partial results would be larger than its keys and values.
constexpr int kMaxSharedRows = 256;
// A task's first tile has not been prefetched, so it should have this many.
constexpr int64_t kWorthwhileTiles = 4;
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
  RowBlock* block;
  int first_tile;
  int end_tile;
  bool shareable;

  int64_t tile_cost() const { return block->rows + kRowsPerRead; }
  int64_t cost() const { return (end_tile - first_tile) * tile_cost(); }
};

// Blocks stay whole while there is enough other work for all threads. The last ones are cut into
// ever smaller runs of segments, as in OpenMP's guided schedule.
void cut_into_tasks(const std::vector<Weighed>& work, int64_t total, AttentionSchedule& schedule) {
  const int threads = schedule.threads;
  int64_t left = total;
  for (const Weighed& item : work) {
    RowBlock& block = *item.block;
    const int64_t cost = item.tile_cost();
    const int64_t fewest = std::min(kWorthwhileTiles, ceil_div(total, threads * cost));
    for (int first = block.first_segment, tile = item.first_tile; first < block.end_segment;) {
      const int64_t rest = item.end_tile - tile, fair = left / (threads * cost);
      const int64_t tiles = std::max(fair / 2, fewest);
      const bool is_last = !item.shareable || rest <= std::max(fair, tiles);
      const int end =
          is_last ? block.end_segment : segment_at((tile + tiles) * kTileTokens - 1) + 1;
      schedule.tasks.push_back({&block, first, end});
      if (first == block.first_segment) block.first_shared = end;
      const int end_tile = std::min(item.end_tile, start_of(end) / kTileTokens);
      left -= (end_tile - tile) * cost;
      first = end, tile = end_tile;
    }
  }
}

void place_partials(const AttentionProblem& problem, AttentionSchedule& schedule) {
  const auto partial_rows = [](const RowBlock& block) {
    const int64_t later = block.end_segment - block.first_shared;
    return later > 0 ? (later + 1) * block.rows : 0;
  };
  for (const RowBlock& block : schedule.blocks) schedule.partial_rows += partial_rows(block);
  if (schedule.partial_rows == 0) return;
  auto* partials = static_cast<float*>(
      thread_scratch(Scratch::kShared, schedule.partial_rows * problem.state_size * sizeof(float)));
  for (RowBlock& block : schedule.blocks) {
    if (partial_rows(block) == 0) continue;
    block.partials = partials;
    partials += partial_rows(block) * problem.state_size;
    for (int row = 0; row < block.rows; ++row) schedule.shared_rows.emplace_back(&block, row);
  }
}

}  // namespace

int first_visible(int position, int window) { return std::max(0, position - window + 1); }

AttentionSchedule schedule_attention(const AttentionProblem& problem,
                                     const std::vector<Request>& requests) {
  AttentionSchedule schedule{{}, {}, thread_count(), {}, 0};
  const int block_rows = choose_block_rows(problem, requests, schedule.threads);
  std::vector<Weighed> work;
  for (const Request& request : requests) {
    const int rows = request.tokens * problem.group, position = request.seq_len - request.tokens;
    for (int kv_head = 0; kv_head < problem.cache.kv_heads; ++kv_head) {
      for (int row = 0; row < rows; row += block_rows) {
        const int count = std::min(block_rows, rows - row);
        const int begin = first_visible(position + row / problem.group, problem.window);
        const int last = (row + count - 1) / problem.group;
        const int ahead = problem.lookahead ? problem.lookahead[request.first_token + last] : 0;
        const int end = position + last + 1 + ahead;
        schedule.blocks.push_back({request.block_table, request.first_token, position, kv_head, row,
                                   count, segment_at(begin), segment_at(end - 1) + 1});
        const int end_tile = static_cast<int>(ceil_div(end, kTileTokens));
        work.push_back({nullptr, begin / kTileTokens, end_tile, rows <= kMaxSharedRows});
      }
    }
  }
  int64_t total = 0;
  for (size_t index = 0; index < work.size(); ++index) {
    work[index].block = &schedule.blocks[index];
    total += work[index].cost();
  }

  if (total * kTileTokens * problem.cache.head_size < kMinParallelWork) schedule.threads = 1;
  if (schedule.threads > 1) {
    // Costly blocks go first, so that cheap ones even out the threads at the end. The cheapest keep
    // their order, in which neighbours read the same keys.
    const int64_t cheap = total / (8 * kTasksPerThread * schedule.threads);
    const auto light = std::stable_partition(
        work.begin(), work.end(), [&](const Weighed& item) { return item.cost() > cheap; });
    std::stable_sort(work.begin(), light,
                     [](const Weighed& a, const Weighed& b) { return a.cost() > b.cost(); });
  }
  schedule.tasks.reserve(work.size() + schedule.threads);
  cut_into_tasks(work, total, schedule);
  place_partials(problem, schedule);
  return schedule;
}

}  // namespace backend_plugin
