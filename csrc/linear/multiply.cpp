#include "linear/multiply.h"

#include "common/parallel.h"
#include "common/scratch.h"
#include "compact/packing.h"
#include "dispatch/kernels.h"
#include "integer/describe.h"

namespace backend_plugin {
namespace {

// The most outputs or inputs of a matrix. A panel then has at most 2^28 elements, which an int can
// count.
constexpr int64_t kMaxSize = 1 << 24;
// The most rows in a block. These are 40 full row groups, and one chunk of them takes 240 KiB,
// which just fits in a slab (see linear/kernel.h).
constexpr int kMaxBlockProductRows = 240;
// The integer kernel reads all of a block's quantized activations for every strip. At this size
// they stay in the L2 cache beside the current strip and the one that is being prefetched.
constexpr int kRoundedRowsBytes = 320 * 1024;
// The most partial sums, rows times outputs, that a task keeps between slabs. They take 512 KiB.
constexpr int kMaxTaskSums = 1 << 17;
// Every task copies its activations first, which takes about as long as multiplying them with this
// many panels.
constexpr int kStagingPanels = 2;
// Fewer multiply-adds than this take a few microseconds, which is about what it costs to hand work
// to other threads. They run on the calling thread.
constexpr int64_t kMinParallelWork = 1 << 16;

bool is_integer(FormatTag tag) {
  return tag == FormatTag::kInt8 || tag == FormatTag::kInt6 || tag == FormatTag::kInt4;
}

Float8Layout describe_float8(const WeightFormat& format, int64_t inputs) {
  const int size = format.group_size;
  require(size > 0 && size % kBlockInputs == 0 && size <= kMaxFloat8Group,
          "a group of 8-bit floats must be a multiple of ", kBlockInputs, " inputs, up to ",
          kMaxFloat8Group, ", not ", size);
  const int bytes = kScalesBytes + size * kPanelOutputs;
  return {size, bytes, ceil_div(inputs, size) * bytes};
}

void require_panels(const char* name, const Tensor& packed, int64_t matrices, int64_t panels,
                    int64_t panel_bytes) {
  require_tensor(name, packed, DType::kInt8, {matrices, panels, panel_bytes});
  require(panels <= 1 || packed.strides[1] == panel_bytes, name,
          " must be contiguous in its last two dimensions");
}

int64_t most_block_rows(const MatrixShape& shape) {
  if (!is_integer(shape.format)) return kMaxBlockProductRows;
  const int64_t row_bytes = shape.integers.block_inputs == kShortBlockInputs
                                ? shape.integers.blocks * sizeof(RoundedBlock<kShortBlockInputs>)
                                : shape.integers.blocks * sizeof(RoundedBlock<kBlockInputs>);
  return std::clamp<int64_t>(kRoundedRowsBytes / row_bytes / kMaxGroupRows * kMaxGroupRows,
                             4 * kMaxGroupRows, kMaxBlockProductRows);
}

// Cuts the rows of each product into blocks of about equal size, at the edges of row groups.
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

// Chooses into how many tasks each block's panels are cut, so that the last thread finishes as
// early as possible. The panels come in `grains` runs of `grain_panels`, which are never split.
int64_t choose_pieces(int64_t blocks, int64_t fewest, int64_t grains, int grain_panels,
                      int threads) {
  const auto duration = [&](int64_t pieces) {
    return ceil_div(blocks * pieces, threads) *
           (ceil_div(grains, pieces) * grain_panels + kStagingPanels);
  };
  int64_t best = fewest;
  for (int64_t pieces = fewest + 1; pieces < fewest + threads && pieces <= grains; ++pieces) {
    if (duration(pieces) < duration(best)) best = pieces;
  }
  return best;
}

}  // namespace

MatrixShape describe_packed(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                            int64_t outputs, int64_t inputs, const WeightFormat& format) {
  require(outputs >= 0 && outputs <= kMaxSize && inputs > 0 && inputs <= kMaxSize, name,
          " must have from 0 to ", kMaxSize, " outputs and from 1 to as many inputs, not ", outputs,
          " and ", inputs);
  const int64_t panels = ceil_div(outputs, kPanelOutputs), depth = inputs + inputs % 2;
  MatrixShape shape{static_cast<int>(outputs),
                    static_cast<int>(inputs),
                    static_cast<int>(panels),
                    static_cast<int>(depth),
                    format.tag,
                    {},
                    {}};
  switch (format.tag) {
    case FormatTag::kPlain:
      require_tensor(name, packed, dtype, {matrices, panels, depth, kPanelOutputs});
      require(packed.strides[2] == kPanelOutputs &&
                  (panels <= 1 || packed.strides[1] == depth * kPanelOutputs),
              name, " must be contiguous in its last three dimensions");
      return shape;
    case FormatTag::kCompact:
      require_compact(name, packed, dtype, matrices, outputs, inputs);
      return shape;
    case FormatTag::kInt8:
    case FormatTag::kInt6:
    case FormatTag::kInt4:
      shape.integers = describe_integers(format, inputs);
      require_panels(name, packed, matrices, panels, shape.integers.panel_bytes);
      return shape;
    case FormatTag::kFloat8:
      shape.float8 = describe_float8(format, inputs);
      require_panels(name, packed, matrices, panels, shape.float8.panel_bytes);
      return shape;
  }
  fail(name, " has the unknown format tag ", static_cast<int>(format.tag));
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
  // A task whose last strip is not full wastes arithmetic. That is free for a few rows, which are
  // bound by memory bandwidth, so only their panels may be divided one by one.
  const int grain_panels = most_rows > kMaxGroupRows ? kMaxStripPanels : 1;
  const int64_t grains = ceil_div(shape.panels, grain_panels);
  const int64_t count = static_cast<int64_t>(blocks.size());
  const bool integers = is_integer(shape.format);
  // The integer kernel does not cut K into slabs, so it keeps no partial sums that need a limit.
  const int64_t fewest = integers ? 1 : ceil_div(most_rows * shape.outputs, kMaxTaskSums);
  const int64_t pieces = choose_pieces(count, fewest, grains, grain_panels, threads);
  const auto boundary = [&](int64_t piece) {
    return std::min(static_cast<int>(grains * piece / pieces * grain_panels), shape.panels);
  };
  const auto multiply_block =
      integers ? integer_kernels_for(dtype).multiply_block : kernels_for(dtype).multiply_block;
  parallel_queue(count * pieces, threads, [&](int64_t task) {
    const int64_t piece = task % pieces;
    multiply_block(shape, blocks[task / pieces], boundary(piece), boundary(piece + 1));
  });
}

}  // namespace backend_plugin
