// The parts of the compact format that the linear ops call.
#pragma once

#include "common/tensor.h"

namespace backend_plugin {

// Checks that `packed` is int8 [matrices, bytes], and that its first header has these sizes.
void require_compact(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                     int64_t outputs, int64_t inputs);

// Copies one output's weights out of a matrix.
void expand_row(char* target, const void* matrix, int64_t output);

}  // namespace backend_plugin
