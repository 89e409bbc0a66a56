// The GEMM driver that linear layers and experts share. It checks a packed weight, and divides the
// work among threads.
#pragma once

#include <vector>

#include "common/tensor.h"
#include "linear/problem.h"

namespace backend_plugin {

// Decodes an op's `format` argument for the weight `packed`. describe_packed checks its fields.
WeightFormat read_format(const OptionalTensor& format, const Tensor& packed);

// Checks that `packed` is a weight of these sizes in `format`, which gives it this shape:
//
//   kPlain      [matrices, panels, depth, 16] of `dtype`
//   kCompact    [matrices, bytes] of int8
//   the others  [matrices, panels, bytes] of int8
MatrixShape describe_packed(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                            int64_t outputs, int64_t inputs, const WeightFormat& format);

// Runs several GEMMs whose weights have one shape and format, such as a layer's experts, on all
// threads. Threads split the rows and the outputs but never K, which keeps each sum's order fixed.
void multiply(DType dtype, const MatrixShape& shape, const std::vector<Product>& products);

}  // namespace backend_plugin
