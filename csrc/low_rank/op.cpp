// The op add_low_rank, which adds the product of each token's own LoRA adapter to a layer's output.
#include <numeric>
#include <vector>

#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// These bounds keep every offset within a block in the range of an int.
constexpr int64_t kMaxSize = 1 << 24;
constexpr int64_t kMaxInnerSize = 1 << 16;
// The most rows in a block. Eight row groups make up for fetching the factors, and still cut a
// prompt into enough tasks for every thread.
constexpr int64_t kMaxTaskRows = 8 * kMaxGroupRows;
// Fewer multiply-adds than this run on the calling thread. The bound is below that of a linear
// layer, because in a decode step nearly every factor comes from memory.
constexpr int64_t kMinParallelWork = 1 << 15;

struct SlotSize {
  int64_t inner_panels;
  int64_t elements;
};

int64_t panels_of(int64_t outputs) { return ceil_div(outputs, kPanelOutputs); }

LowRankShape describe_layer(const Tensor& out, const Tensor& x, const Tensor& part_outputs) {
  require_floating("x", x);
  require_tensor("x", x, x.dtype, {kAnySize, kAnySize});
  require_tensor("part_outputs", part_outputs, DType::kInt32, {kAnySize});
  const int64_t inputs = x.sizes[1], parts = part_outputs.sizes[0];
  const int32_t* sizes = part_outputs.as<int32_t>();
  require(parts > 0 && *std::min_element(sizes, sizes + parts) > 0,
          "part_outputs must hold at least one size, and only positive ones");
  const int64_t outputs = std::accumulate(sizes, sizes + parts, int64_t{0});
  require(inputs > 0 && inputs <= kMaxSize && outputs <= kMaxSize, "a layer must have from 1 to ",
          kMaxSize, " inputs and outputs, not ", inputs, " and ", outputs);
  require_tensor("out", out, x.dtype, {x.sizes[0], outputs});
  const int64_t depth = ceil_div(inputs, kLowRankDepthMultiple) * kLowRankDepthMultiple;
  return {static_cast<int>(inputs), static_cast<int>(depth), static_cast<int>(parts), sizes};
}

// Checks the ranks of a slot that is in use.
SlotSize measure_slot(const LowRankShape& shape, const int32_t* ranks, const Tensor& packed) {
  int64_t inner = 0, elements = 0;
  for (int part = 0; part < shape.parts; ++part) {
    require(ranks[part] >= 0 && ranks[part] % 2 == 0, "ranks must be even and not negative, not ",
            ranks[part]);
    inner += ranks[part];
    require(inner <= kMaxInnerSize, "the ranks of a slot must add up to at most ", kMaxInnerSize);
    elements += panels_of(shape.part_outputs[part]) * kPanelOutputs * ranks[part];
  }
  elements += panels_of(inner) * kPanelOutputs * shape.depth;
  require(elements <= packed.sizes[1], "packed must have ", elements,
          " elements in a slot for these ranks, not ", packed);
  return {panels_of(inner), elements};
}

// With a block for every thread, a task runs both products of one block, so no thread waits for
// another. With fewer, as for a single request, each product is cut into ranges of panels.
void run_blocks(const LowRankKernels& kernels, const LowRankShape& shape,
                const std::vector<LowRankBlock>& blocks, int threads) {
  int out_panels = 0;
  for (int part = 0; part < shape.parts; ++part) out_panels += panels_of(shape.part_outputs[part]);
  const int64_t count = static_cast<int64_t>(blocks.size()), pieces = threads / count;
  if (pieces <= 1) {
    return parallel_queue(count, threads, [&](int64_t index) {
      kernels.shrink(shape, blocks[index], 0, blocks[index].inner_panels);
      kernels.expand(shape, blocks[index], 0, out_panels);
    });
  }
  const auto in_pieces = [&](auto kernel, const auto& panels_in) {
    parallel_queue(count * pieces, threads, [&](int64_t task) {
      const LowRankBlock& block = blocks[task / pieces];
      const int64_t panels = panels_in(block), piece = task % pieces;
      const int first = panels * piece / pieces, end = panels * (piece + 1) / pieces;
      if (first < end) kernel(shape, block, first, end);
    });
  };
  in_pieces(kernels.shrink, [](const LowRankBlock& block) { return block.inner_panels; });
  in_pieces(kernels.expand, [&](const LowRankBlock&) { return out_panels; });
}

}  // namespace

void add_low_rank(const Tensor& out, const Tensor& x, const Tensor& packed, const Tensor& ranks,
                  const Tensor& part_outputs, const Tensor& slot_tensor) {
  const LowRankShape shape = describe_layer(out, x, part_outputs);
  require_tensor("packed", packed, x.dtype, {kAnySize, kAnySize});
  const int64_t tokens = x.sizes[0], slot_count = packed.sizes[0];
  require_tensor("ranks", ranks, DType::kInt32, {slot_count, shape.parts});
  require_tensor("slots", slot_tensor, DType::kInt32, {tokens});
  const int32_t* slots = slot_tensor.as<int32_t>();

  // A counting sort groups the tokens by slot, so that each adapter's factors are read once.
  std::vector<int64_t> ends(slot_count + 1);
  for (int64_t token = 0; token < tokens; ++token) {
    require(slots[token] >= -1 && slots[token] < slot_count, "slot ", slots[token],
            " is neither -1 nor one of the ", slot_count, " slots");
    if (slots[token] >= 0) ++ends[slots[token] + 1];
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<char*> addresses(2 * tokens);
  char **x_rows = addresses.data(), **out_rows = x_rows + tokens;
  for (int64_t token = 0; token < tokens; ++token) {
    if (slots[token] < 0) continue;
    const int64_t place = ends[slots[token]]++;
    x_rows[place] = x.row(token);
    out_rows[place] = out.row(token);
  }

  std::vector<LowRankBlock> blocks;
  blocks.reserve(slot_count + tokens / kMaxTaskRows);
  int64_t work = 0, inner_size = 0;
  for (int64_t slot = 0; slot < slot_count; ++slot) {
    const int64_t first = slot == 0 ? 0 : ends[slot - 1], rows = ends[slot] - first;
    if (rows == 0) continue;
    const int32_t* own_ranks = ranks.as<int32_t>() + slot * ranks.strides[0];
    const SlotSize size = measure_slot(shape, own_ranks, packed);
    const int64_t count = size.elements > 0 ? ceil_div(rows, kMaxTaskRows) : 0;
    for (int64_t index = 0; index < count; ++index) {
      const int64_t begin = first + rows * index / count, end = first + rows * (index + 1) / count;
      blocks.push_back({packed.row(slot), own_ranks, x_rows + begin, out_rows + begin,
                        static_cast<int>(end - begin), static_cast<int>(size.inner_panels),
                        nullptr});
    }
    work += rows * size.elements;
    inner_size += rows * size.inner_panels * kPanelOutputs;
  }
  if (blocks.empty()) return;

  float* inner = static_cast<float*>(thread_scratch(Scratch::kShared, inner_size * sizeof(float)));
  for (LowRankBlock& block : blocks) {
    block.inner = inner;
    inner += block.rows * block.inner_panels * kPanelOutputs;
  }
  run_blocks(kernels_for(x.dtype).low_rank, shape, blocks,
             work < kMinParallelWork ? 1 : thread_count());
}

}  // namespace backend_plugin
