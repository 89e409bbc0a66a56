#include "linear/multiply.h"

#include "common/parallel.h"
#include "common/scratch.h"
#include "compact/packing.h"
#include "dispatch/kernels.h"

namespace backend_plugin {
namespace {

constexpr int64_t kMaxSize = 1 << 24;  // of either side, so that offsets in a panel fit an int
constexpr int kMaxBlockProductRows = 240;
constexpr int kRoundedRowsBytes = 320 * 1024;  // of a block, in the L2 cache beside two strips
constexpr int kMaxTaskSums = 1 << 17;          // rows times outputs
// Staging a task's rows takes about as long as multiplying them with this many panels.
constexpr int kStagingPanels = 2;
// Fewer multiplications than this run on the calling thread.
constexpr int64_t kMinParallelWork = 1 << 16;

// `format` is the bits, the Grouping, the inputs in a group, and the levels of 4-bit codes.
IntegerLayout describe_integers(const Tensor& format, int64_t inputs) {
  require_tensor("format", format, DType::kInt32, {3 + kNibbleLevels});
  const int32_t* words = format.as<int32_t>();
  const int bits = words[0], grouping = words[1], group_size = words[2];
  require(bits == 4 || bits == 8, "integer weights must have 4 or 8 bits, not ", bits);
  require(grouping >= 0 && grouping < kGroupings, "unknown grouping ", grouping);
  require(group_size > 0 && group_size % kBlockInputs == 0, "a group must be a multiple of ",
          kBlockInputs, " inputs, not ", group_size);
  IntegerLayout layout{};
  layout.bits = bits;
  layout.grouping = static_cast<Grouping>(grouping);
  layout.blocks = static_cast<int>(ceil_div(inputs, kBlockInputs));
  layout.group_blocks = group_size / kBlockInputs;
  layout.group_bytes = grouping * kPanelOutputs;  // each grouping takes one more byte per output
  const int64_t header =
      kPanelOutputs * sizeof(float) + ceil_div(inputs, group_size) * layout.group_bytes;
  layout.codes_offset = ceil_div(header, kCacheLineBytes) * kCacheLineBytes;
  layout.panel_bytes =
      layout.codes_offset + int64_t{layout.blocks} * kBlockInputs * kPanelOutputs * bits / 8;
  std::copy(words + 3, words + 3 + kNibbleLevels, layout.levels);
  return layout;
}

int64_t most_block_rows(const MatrixShape& shape) {
  if (shape.integers.bits == 0) return kMaxBlockProductRows;
  const int64_t fitting = kRoundedRowsBytes / (shape.integers.blocks * sizeof(RoundedBlock));
  return std::clamp<int64_t>(fitting / kMaxGroupRows * kMaxGroupRows, 4 * kMaxGroupRows,
                             kMaxBlockProductRows);
}

std::vector<Product> cut_into_blocks(const std::vector<Product>& products, int64_t most_rows) {
  std::vector<Product> blocks;
  for (const Product& whole : products) {
    const int64_t groups = ceil_div(whole.rows, kMaxGroupRows);
    const int64_t count = ceil_div(whole.rows, most_rows);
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
                            int64_t outputs, int64_t inputs, const OptionalTensor& format) {
  require(outputs >= 0 && outputs <= kMaxSize && inputs > 0 && inputs <= kMaxSize, name,
          " must have from 0 to ", kMaxSize, " outputs and from 1 to as many inputs, not ", outputs,
          " and ", inputs);
  const int64_t panels = ceil_div(outputs, kPanelOutputs), depth = inputs + inputs % 2;
  const IntegerLayout integers = format ? describe_integers(*format, inputs) : IntegerLayout{};
  const bool compact = !format && packed.dtype == DType::kInt8;
  if (compact) {
    require_compact(name, packed, dtype, matrices, outputs, inputs);
  } else if (format) {
    require_tensor(name, packed, DType::kInt8, {matrices, panels, integers.panel_bytes});
    require(panels <= 1 || packed.strides[1] == integers.panel_bytes, name,
            " must be contiguous in its last two dimensions");
  } else {
    require_tensor(name, packed, dtype, {matrices, panels, depth, kPanelOutputs});
    require(packed.strides[2] == kPanelOutputs &&
                (panels <= 1 || packed.strides[1] == depth * kPanelOutputs),
            name, " must be contiguous in its last three dimensions");
  }
  return {static_cast<int>(outputs),
          static_cast<int>(inputs),
          static_cast<int>(panels),
          static_cast<int>(depth),
          compact,
          integers};
}

void multiply(DType dtype, const MatrixShape& shape, const std::vector<Product>& products) {
  const std::vector<Product> blocks = cut_into_blocks(products, most_block_rows(shape));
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
  const bool integers = shape.integers.bits != 0;  // their kernel keeps one tile's sums
  const int64_t fewest = integers ? 1 : ceil_div(most_rows * shape.outputs, kMaxTaskSums);
  const int64_t pieces = choose_pieces(count, fewest, units, unit_panels, threads);
  const auto boundary = [&](int64_t piece) {
    return std::min(static_cast<int>(units * piece / pieces * unit_panels), shape.panels);
  };
  const auto multiply_block =
      integers ? integer_kernels_for(dtype).multiply_block : kernels_for(dtype).multiply_block;
  parallel_queue(count * pieces, threads, [&](int64_t task) {
    const int64_t piece = task % pieces;
    multiply_block(shape, blocks[task / pieces], boundary(piece), boundary(piece + 1));
  });
}

}  // namespace backend_plugin
