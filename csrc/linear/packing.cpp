// pack_weight writes the plain layout of linear/problem.h, and weight_rows reads rows back out of a
// weight in any format.
#include <cstring>

#include "common/parallel.h"
#include "compact/packing.h"
#include "dispatch/kernels.h"
#include "linear/multiply.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// The bytes that one output contributes to one k-step: a pair of bfloat16, or a single element.
int bytes_per_pack(DType dtype) { return dtype == DType::kFloat16 ? 2 : 4; }

template <int kPackBytes>
void pack_panel(char* panel, const char* rows, int64_t row_stride, int count, int64_t row_bytes) {
  const auto copy = [&](int64_t at, int row_count, int64_t bytes) {
    for (int row = 0; row < row_count; ++row) {
      std::memcpy(panel + at * kPanelOutputs + row * kPackBytes, rows + row * row_stride + at,
                  bytes);
    }
  };
  int64_t at = 0;
  // Full panels have a loop of their own, which the compiler unrolls because its count is constant.
  for (; count == kPanelOutputs && at + kPackBytes <= row_bytes; at += kPackBytes) {
    copy(at, kPanelOutputs, kPackBytes);
  }
  for (; at + kPackBytes <= row_bytes; at += kPackBytes) copy(at, count, kPackBytes);
  if (at < row_bytes) copy(at, count, row_bytes - at);
}

template <int kPackBytes>
void unpack_row(char* target, const char* panel, int row, int64_t row_bytes) {
  const char* column = panel + row * kPackBytes;
  int64_t at = 0;
  for (; at + kPackBytes <= row_bytes; at += kPackBytes) {
    std::memcpy(target + at, column + at * kPanelOutputs, kPackBytes);
  }
  if (at < row_bytes) std::memcpy(target + at, column + at * kPanelOutputs, row_bytes - at);
}

}  // namespace

void pack_weight(const Tensor& packed, const Tensor& weight) {
  require_floating("weight", weight);
  require_tensor("weight", weight, weight.dtype, {kAnySize, kAnySize, kAnySize});
  const int64_t matrices = weight.sizes[0], bytes = weight.element_bytes();
  const MatrixShape shape =
      describe_packed("packed", packed, weight.dtype, matrices, weight.sizes[1], weight.sizes[2],
                      WeightFormat{FormatTag::kPlain});
  const auto pack = bytes_per_pack(weight.dtype) == 2 ? pack_panel<2> : pack_panel<4>;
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
  const MatrixShape shape = describe_packed("packed", packed, out.dtype, 1, outputs, out.row_size(),
                                            read_format(format, packed));
  const int64_t* indices = index_tensor.as<int64_t>();
  for (int64_t row = 0; row < index_tensor.sizes[0]; ++row) {
    require(indices[row] >= 0 && indices[row] < outputs, "index ", indices[row],
            " is outside the weight's ", outputs, " rows");
  }
  const auto unpack = bytes_per_pack(out.dtype) == 2 ? unpack_row<2> : unpack_row<4>;
  parallel_for(out.rows(), shape.inputs, [&](int64_t row) {
    const int within = static_cast<int>(indices[row] % kPanelOutputs);
    const int64_t panel = indices[row] / kPanelOutputs;
    switch (shape.format) {
      case FormatTag::kPlain:
        return unpack(out.row(row), packed.at(panel * kPanelOutputs * shape.depth), within,
                      shape.inputs * out.element_bytes());
      case FormatTag::kCompact:
        return expand_row(out.row(row), packed.data, indices[row]);
      case FormatTag::kInt8:
      case FormatTag::kInt6:
      case FormatTag::kInt4:
        return integer_kernels_for(out.dtype).dequantize_row(
            out.row(row), packed.at(panel * shape.integers.panel_bytes), within, shape);
      case FormatTag::kFloat8:
        return kernels_for(out.dtype).dequantize_float8_row(
            out.row(row), packed.at(panel * shape.float8.panel_bytes), within, shape);
    }
  });
}

}  // namespace backend_plugin
