// What the other ops need to know of a compact matrix.
#pragma once

#include "common/tensor.h"

namespace backend_plugin {

// Checks `packed`, of int8 [matrices, bytes], against its first matrix's header.
void require_compact(const char* name, const Tensor& packed, DType dtype, int64_t matrices,
                     int64_t outputs, int64_t inputs);

// Copies one output's weights out of a matrix.
void expand_row(char* target, const void* matrix, int64_t output);

}  // namespace backend_plugin
