#include "linear/division.h"

#include "common/parallel.h"

namespace backend_plugin {
namespace {

// The most rows in a block. They are 40 full row groups, and make fetching and expanding a panel
// cost about 2% of multiplying by it.
constexpr int64_t kMaxBlockProductRows = 240;
// A thread stages a block's rows before it multiplies them, which takes about as long as
// multiplying them with this many panels.
constexpr int64_t kStagingPanels = 2;
// Fetching a panel from memory takes about as long as multiplying it with this many rows.
constexpr int64_t kFetchingRows = 4;
// Fewer multiply-adds than this take a few microseconds, which is about what it costs to hand work
// to other threads. They run on the calling thread.
constexpr int64_t kMinParallelWork = 1 << 16;
// A task starts with nothing prefetched. One of this many multiply-adds, with fetching counted as
// above, takes several microseconds, and so makes up for that.
constexpr int64_t kMinTaskWork = 1 << 19;

int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// The integer kernel reads all of a block's quantized rows for every strip, so they must stay in
// the L2 cache.
int64_t most_block_rows(const MatrixShape& shape) {
  if (!shape.has_integers) return kMaxBlockProductRows;
  const int64_t row_bytes = shape.integers.block_inputs == kShortBlockInputs
                                ? shape.integers.blocks * sizeof(RoundedBlock<kShortBlockInputs>)
                                : shape.integers.blocks * sizeof(RoundedBlock<kBlockInputs>);
  return std::clamp<int64_t>(shape.staging_bytes / row_bytes / kMaxGroupRows * kMaxGroupRows,
                             4 * kMaxGroupRows, kMaxBlockProductRows);
}

// A task whose last strip is not full wastes arithmetic. That is free for a few rows, which are
// bound by memory bandwidth, so only their panels may be divided one by one.
int64_t grain_of(const MatrixShape& shape, int64_t rows) {
  if (rows <= kMaxGroupRows) return 1;
  return shape.has_integers ? kMaxIntegerStripPanels : kMaxStripPanels;
}

// Large blocks fetch the weights less often. But where a thread would get only a few panels of one,
// it would spend its time staging, or there would be no panels left for it.
int64_t choose_block_rows(const MatrixShape& shape, const std::vector<Product>& products,
                          int threads) {
  int64_t best = 0, shortest = 0;
  for (int64_t most = most_block_rows(shape);; most = round_up(most / 2, kMaxGroupRows)) {
    int64_t blocks = 0, rows = 0;
    for (const Product& product : products) {
      blocks += ceil_div(product.rows, most);
      rows += product.rows;
    }
    const int64_t grain = grain_of(shape, rows = ceil_div(rows, blocks));
    const int64_t panels = ceil_div(blocks * ceil_div(shape.panels, grain), threads) * grain;
    const int64_t staged_blocks = ceil_div(panels, shape.panels);
    const int64_t duration =
        panels * (rows + kFetchingRows) + staged_blocks * rows * kStagingPanels;
    if (best == 0 || duration < shortest) best = most, shortest = duration;
    if (most == kMaxGroupRows) return best;
  }
}

// Cuts the rows of each product into blocks of about equal size, at the edges of row groups.
std::vector<Product> cut_into_blocks(const std::vector<Product>& products, int64_t most_rows) {
  std::vector<Product> blocks;
  for (const Product& whole : products) {
    const int64_t groups = ceil_div(whole.rows, kMaxGroupRows);
    const int64_t count = ceil_div(whole.rows, most_rows);
    for (int64_t index = 0, row = 0; index < count; ++index) {
      const int64_t end = std::min(groups * (index + 1) / count * kMaxGroupRows, whole.rows);
      Product& block = blocks.emplace_back(whole);
      block.x += row, block.out += row, block.rows = end - row;
      if (block.operand != nullptr) block.operand += row;
      row = end;
    }
  }
  return blocks;
}

// Tasks shrink as the work runs out, as in OpenMP's guided schedule. The large ones keep the costs
// of starting low, and the small ones let the other threads make up for a slow core.
std::vector<GemmTask> cut_into_tasks(const MatrixShape& shape, const std::vector<Product>& blocks,
                                     int threads) {
  int64_t left = 0;  // the work, as panels times rows
  for (const Product& block : blocks) left += shape.panels * (block.rows + kFetchingRows);
  const int64_t share = ceil_div(left, threads);
  std::vector<GemmTask> tasks;
  for (int index = 0; index < static_cast<int>(blocks.size()); ++index) {
    const int64_t rows = blocks[index].rows, cost = rows + kFetchingRows;
    const int64_t grain = grain_of(shape, rows);
    // Rows that do not fit in the cache whole are staged by every task, one slab of inputs at a
    // time, and the task's float32 sums wait in the cache between slabs.
    const bool in_slabs = !shape.has_integers &&
                          rows * shape.depth * shape.staged_element_bytes > shape.staging_bytes;
    const int64_t fitting = shape.staging_bytes / (rows * kScalesBytes) / grain * grain;
    const int64_t most = in_slabs ? fitting : shape.panels;
    const int64_t worthwhile = std::max(kMinTaskWork / (cost * kPanelOutputs * shape.inputs),
                                        in_slabs ? 8 * kStagingPanels : 1);
    const int64_t fewest = std::min(worthwhile, ceil_div(share, cost));
    for (int first = 0; first < shape.panels;) {
      const int64_t rest = shape.panels - first, fair = left / (threads * cost);
      const int64_t wanted = std::max({fair >= rest ? rest : fair / 2, fewest, int64_t{1}});
      // A remainder that is too small for a task of its own is spread over the others.
      const int64_t pieces = std::max(ceil_div(rest, most), (rest + wanted / 2) / wanted);
      const int panels = std::min(rest, round_up(ceil_div(rest, pieces), grain));
      tasks.push_back({index, first, first + panels});
      first += panels;
      left -= panels * cost;
    }
  }
  return tasks;
}

}  // namespace

int count_equal_runs(const MatrixShape& shape, const std::vector<Product>& products) {
  // A thread's share may be one task of the least size for every this many threads.
  constexpr int kThreadsPerTask = 8;
  const int64_t rows = products.empty() ? 0 : products[0].rows;
  if (rows == 0 || rows > kMaxGroupRows) return 0;
  for (const Product& product : products) {
    if (product.rows != rows) return 0;
  }
  const int64_t panels = shape.panels * static_cast<int64_t>(products.size());
  const int64_t weights = int64_t{kPanelOutputs} * shape.inputs, threads = thread_count();
  if (panels * rows < kMinParallelWork / weights) return 0;
  const int64_t share = ceil_div(panels, threads) * (rows + kFetchingRows) * weights;
  return share <= kMinTaskWork * threads / kThreadsPerTask ? std::min(threads, panels) : 0;
}

GemmDivision divide_gemms(const MatrixShape& shape, const std::vector<Product>& products) {
  int64_t rows = 0;
  for (const Product& product : products) rows += product.rows;
  if (rows == 0 || shape.panels == 0) return {1, {}, {}};
  const int threads = rows * shape.outputs < kMinParallelWork / shape.inputs ? 1 : thread_count();
  GemmDivision division{threads, {}, {}};
  division.blocks = cut_into_blocks(products, choose_block_rows(shape, products, threads));
  division.tasks = cut_into_tasks(shape, division.blocks, threads);
  return division;
}

}  // namespace backend_plugin
