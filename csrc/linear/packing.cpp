// pack_weight and weight_rows: into the layout of linear/problem.h, and out of it.
#include <cstring>

#include "common/parallel.h"
#include "compact/packing.h"
#include "dispatch/kernels.h"
#include "linear/multiply.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// A unit is what one output contributes to one step of the sum: a pair of bfloat16, or an element.
int unit_bytes(DType dtype) { return dtype == DType::kFloat16 ? 2 : 4; }

template <int kUnit>
void pack_panel(char* panel, const char* rows, int64_t row_stride, int count, int64_t row_bytes) {
  const auto copy = [&](int64_t at, int row_count, int64_t bytes) {
    for (int row = 0; row < row_count; ++row) {
      std::memcpy(panel + at * kPanelOutputs + row * kUnit, rows + row * row_stride + at, bytes);
    }
  };
  int64_t at = 0;
  // A constant count unrolls.
  for (; count == kPanelOutputs && at + kUnit <= row_bytes; at += kUnit) {
    copy(at, kPanelOutputs, kUnit);
  }
  for (; at + kUnit <= row_bytes; at += kUnit) copy(at, count, kUnit);
  if (at < row_bytes) copy(at, count, row_bytes - at);
}

template <int kUnit>
void unpack_row(char* target, const char* panel, int row, int64_t row_bytes) {
  const char* column = panel + row * kUnit;
  int64_t at = 0;
  for (; at + kUnit <= row_bytes; at += kUnit) {
    std::memcpy(target + at, column + at * kPanelOutputs, kUnit);
  }
  if (at < row_bytes) std::memcpy(target + at, column + at * kPanelOutputs, row_bytes - at);
}

}  // namespace

void pack_weight(const Tensor& packed, const Tensor& weight) {
  require_floating("weight", weight);
  require_tensor("weight", weight, weight.dtype, {kAnySize, kAnySize, kAnySize});
  const int64_t matrices = weight.sizes[0], bytes = weight.element_bytes();
  const MatrixShape shape =
      describe_packed("packed", packed, weight.dtype, matrices, weight.sizes[1], weight.sizes[2]);
  require(!shape.compact, "packed must be ", weight.dtype, ", not ", packed);
  const auto pack = unit_bytes(weight.dtype) == 2 ? pack_panel<2> : pack_panel<4>;
  const int64_t panel_size = shape.depth * kPanelOutputs;
  parallel_for(matrices * shape.panels, panel_size, [&](int64_t index) {
    const int64_t matrix = index / shape.panels, first = index % shape.panels * kPanelOutputs;
    const int count = static_cast<int>(std::min<int64_t>(kPanelOutputs, shape.outputs - first));
    char* panel = packed.at(matrix * packed.strides[0] + first * shape.depth);
    if (count < kPanelOutputs || shape.inputs < shape.depth) {
      std::memset(panel, 0, panel_size * bytes);
    }
    pack(panel, weight.at(matrix * weight.strides[0] + first * weight.strides[1]),
         weight.strides[1] * bytes, count, shape.inputs * bytes);
  });
}

void weight_rows(const Tensor& out, const Tensor& packed, const Tensor& index_tensor,
                 int64_t outputs, const OptionalTensor& format) {
  require_floating("out", out);
  require_tensor("indices", index_tensor, DType::kInt64, {out.rows()});
  const MatrixShape shape =
      describe_packed("packed", packed, out.dtype, 1, outputs, out.row_size(), format);
  const int64_t* indices = index_tensor.as<int64_t>();
  for (int64_t row = 0; row < index_tensor.sizes[0]; ++row) {
    require(indices[row] >= 0 && indices[row] < outputs, "index ", indices[row],
            " is outside the weight's ", outputs, " rows");
  }
  const auto unpack = unit_bytes(out.dtype) == 2 ? unpack_row<2> : unpack_row<4>;
  parallel_for(out.rows(), shape.inputs, [&](int64_t row) {
    const int within = static_cast<int>(indices[row] % kPanelOutputs);
    if (shape.compact) return expand_row(out.row(row), packed.data, indices[row]);
    if (format) {
      const char* panel = packed.at(indices[row] / kPanelOutputs * shape.integers.panel_bytes);
      return integer_kernels_for(out.dtype).dequantize_row(out.row(row), panel, within, shape);
    }
    unpack(out.row(row), packed.at((indices[row] - within) * shape.depth), within,
           shape.inputs * out.element_bytes());
  });
}

}  // namespace backend_plugin
