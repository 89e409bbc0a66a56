// This file is compiled once for each instruction set that has its own way to multiply bytes.
// kernel_table.cpp does the same for the floating-point kernels.
#include "dispatch/kernels.h"
#include "integer/dequantize.h"
#include "integer/kernel.h"
#include "integer/quantize.h"

namespace backend_plugin::ISA {

template <typename T>
constexpr IntegerKernels kKernels = {
    multiply_integer_block<T>,
    round_head<T>,
    quantize_row<T>,
    dequantize_row<T>,
};

extern const IntegerTable kIntegerTable = {
    {kKernels<BFloat16>, kKernels<Float16>, kKernels<float>}};

}  // namespace backend_plugin::ISA
