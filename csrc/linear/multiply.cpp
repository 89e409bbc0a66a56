#include "linear/multiply.h"

#include "common/caches.h"
#include "common/parallel.h"
#include "common/scratch.h"
#include "compact/packing.h"
#include "dispatch/kernels.h"
#include "integer/describe.h"
#include "linear/division.h"

namespace backend_plugin {
namespace {

// The most outputs or inputs of a matrix. A panel then has at most 2^28 elements, which an int can
// count.
constexpr int64_t kMaxSize = 1 << 24;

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
                    is_integer(format.tag),
                    // The rest of the cache is left to the weights, and to sums or outputs.
                    l2_cache_bytes() / 2,
                    kernels_for(dtype).staged_element_bytes,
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
  // With a gate, only the first half of the panels is divided. A task stores its gates in `out`,
  // and then goes on to the same panels of the second half.
  const Fusion* fusion = products.empty() ? nullptr : products[0].fusion;
  const int gate_panels = fusion ? fusion->first_output / kPanelOutputs : 0;
  MatrixShape divided = shape;
  divided.panels -= gate_panels;
  const auto multiply_block = shape.has_integers ? integer_kernels_for(dtype).multiply_block
                                                 : kernels_for(dtype).multiply_block;
  const auto run = [&](Product block, uint64_t number, int first_panel, int end_panel) {
    block.is_staged = staged_number() == number;
    staged_number() = number;
    if (gate_panels > 0) {
      const Product gates{block.weight, block.bias, block.x,
                          block.out,    block.rows, block.is_staged};
      multiply_block(shape, gates, first_panel, end_panel);
      block.is_staged = true;
    }
    multiply_block(shape, block, gate_panels + first_panel, gate_panels + end_panel);
  };
  // Each block of each call gets a number of its own, by which a thread knows what it has staged.
  static std::atomic<uint64_t> next_number{1};
  if (const int runs = count_equal_runs(divided, products)) {
    const uint64_t first_number = next_number.fetch_add(products.size());
    const int64_t panels = divided.panels, total = panels * static_cast<int64_t>(products.size());
    return parallel_queue(runs, runs, [&](int64_t index) {
      for (int64_t at = total * index / runs, end = total * (index + 1) / runs; at < end;) {
        const int64_t product = at / panels, first = at % panels;
        const int64_t count = std::min(panels - first, end - at);
        run(products[product], first_number + product, first, first + count);
        at += count;
      }
    });
  }
  const GemmDivision division = divide_gemms(divided, products);
  const uint64_t first_number = next_number.fetch_add(division.blocks.size());
  parallel_queue(static_cast<int64_t>(division.tasks.size()), division.threads, [&](int64_t index) {
    const GemmTask& task = division.tasks[index];
    run(division.blocks[task.block], first_number + task.block, task.first_panel, task.end_panel);
  });
}

}  // namespace backend_plugin
