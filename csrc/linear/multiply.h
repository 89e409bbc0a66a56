// What the ops on packed weights share: their checks, and the split of their work among threads.
#pragma once

#include <vector>

#include "common/tensor.h"
#include "linear/problem.h"

namespace backend_plugin {

// Checks `packed`, which is one of:
//   plain                   [matrices, panels, depth, 16]
//   compact                 int8 [matrices, bytes]
//   integers in a `format`  int8 [matrices, panels, bytes]
MatrixShape describe_packed(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                            int64_t outputs, int64_t inputs, const OptionalTensor& format = {});

// Runs products of one shape on all threads.
void multiply(DType dtype, const MatrixShape& shape, const std::vector<Product>& products);

}  // namespace backend_plugin
