#include "linear/multiply.h"

#include "common/parallel.h"
#include "dispatch/kernels.h"

namespace backend_plugin {
namespace {

constexpr int64_t kMaxSize = 1 << 24;  // of either side, so that offsets in a panel fit an int
constexpr int kMaxBlockProductRows = 240;
constexpr int kMaxTaskSums = 1 << 17;  // rows times outputs
// Staging a task's rows takes about as long as multiplying them with this many panels.
constexpr int kStagingPanels = 2;
// Fewer multiplications than this run on the calling thread.
constexpr int64_t kMinParallelWork = 1 << 16;

std::vector<Product> cut_into_blocks(const std::vector<Product>& products) {
  std::vector<Product> blocks;
  for (const Product& whole : products) {
    const int64_t groups = ceil_div(whole.rows, kMaxGroupRows);
    const int64_t count = ceil_div(whole.rows, kMaxBlockProductRows);
    for (int64_t index = 0, row = 0; index < count; ++index) {
      const int64_t end = std::min(groups * (index + 1) / count * kMaxGroupRows, whole.rows);
      blocks.push_back({whole.weight, whole.bias, whole.x + row, whole.out + row, end - row});
      row = end;
    }
  }
  return blocks;
}

// The number of pieces per block, from `fewest` up, with which the last thread finishes first.
int64_t choose_pieces(int64_t blocks, int64_t fewest, int64_t units, int unit_panels, int threads) {
  const auto duration = [&](int64_t pieces) {
    return ceil_div(blocks * pieces, threads) *
           (ceil_div(units, pieces) * unit_panels + kStagingPanels);
  };
  int64_t best = fewest;
  for (int64_t pieces = fewest + 1; pieces < fewest + threads && pieces <= units; ++pieces) {
    if (duration(pieces) < duration(best)) best = pieces;
  }
  return best;
}

}  // namespace

MatrixShape describe_packed(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                            int64_t outputs, int64_t inputs) {
  require(outputs >= 0 && outputs <= kMaxSize && inputs > 0 && inputs <= kMaxSize, name,
          " must have from 0 to ", kMaxSize, " outputs and from 1 to as many inputs, not ", outputs,
          " and ", inputs);
  const int64_t panels = ceil_div(outputs, kPanelOutputs), depth = inputs + inputs % 2;
  require_tensor(name, packed, dtype, {matrices, panels, depth, kPanelOutputs});
  require(packed.strides[2] == kPanelOutputs &&
              (panels <= 1 || packed.strides[1] == depth * kPanelOutputs),
          name, " must be contiguous in its last three dimensions");
  return {static_cast<int>(outputs), static_cast<int>(inputs), static_cast<int>(panels),
          static_cast<int>(depth)};
}

void multiply(DType dtype, const MatrixShape& shape, const std::vector<Product>& products) {
  const std::vector<Product> blocks = cut_into_blocks(products);
  int64_t rows = 0, most_rows = 0;
  for (const Product& block : blocks) {
    rows += block.rows;
    most_rows = std::max(most_rows, block.rows);
  }
  if (rows == 0 || shape.panels == 0) return;

  const int threads = rows * shape.outputs < kMinParallelWork / shape.inputs ? 1 : thread_count();
  // A partial strip wastes arithmetic, which only a product that waits for memory can spare.
  const int unit_panels = most_rows > kMaxGroupRows ? kMaxStripPanels : 1;
  const int64_t units = ceil_div(shape.panels, unit_panels);
  const int64_t count = static_cast<int64_t>(blocks.size());
  const int64_t pieces = choose_pieces(count, ceil_div(most_rows * shape.outputs, kMaxTaskSums),
                                       units, unit_panels, threads);
  const auto boundary = [&](int64_t piece) {
    return std::min(static_cast<int>(units * piece / pieces * unit_panels), shape.panels);
  };
  const auto multiply_block = kernels_for(dtype).multiply_block;
  parallel_queue(count * pieces, threads, [&](int64_t task) {
    const int64_t piece = task % pieces;
    multiply_block(shape, blocks[task / pieces], boundary(piece), boundary(piece + 1));
  });
}

}  // namespace backend_plugin
