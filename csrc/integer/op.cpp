// The op quantize_weight, which rounds each row of a weight to 8 or 4 bits.
#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {

void quantize_weight(const Tensor& codes, const Tensor& scales, const Tensor& block_scales,
                     const Tensor& weight, const OptionalTensor& levels) {
  require_floating("weight", weight);
  require_tensor("weight", weight, weight.dtype, {kAnySize, kAnySize});
  const int64_t outputs = weight.sizes[0], inputs = weight.sizes[1];
  require_tensor("codes", codes, DType::kInt8, {outputs, inputs});
  require_tensor("scales", scales, DType::kFloat32, {outputs});
  require_tensor("block_scales", block_scales, DType::kInt8,
                 {outputs, ceil_div(inputs, kBlockInputs)});
  const int8_t* table = levels ? levels->as<int8_t>() : nullptr;
  if (levels) {
    require_tensor("levels", *levels, DType::kInt8, {kNibbleLevels});
    require(std::is_sorted(table, table + kNibbleLevels) && table[0] < 0 &&
                -table[0] >= table[kNibbleLevels - 1],
            "levels must ascend from the one that is farthest from zero");
  }
  const IntegerKernels& kernels = integer_kernels_for(weight.dtype);
  const auto bytes = [](const Tensor& tensor, int64_t row) {
    return reinterpret_cast<int8_t*>(tensor.row(row));
  };
  parallel_for(outputs, inputs, [&](int64_t row) {
    scales.as<float>()[row] = kernels.quantize_row(bytes(codes, row), bytes(block_scales, row),
                                                   weight.row(row), inputs, table);
  });
}

}  // namespace backend_plugin
