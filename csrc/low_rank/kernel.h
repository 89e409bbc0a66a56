// The kernels of LoRA adapters.
#pragma once

#include "low_rank/problem.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

template <typename T>
constexpr LowRankKernels kLowRankKernels = {};

}  // namespace backend_plugin::ISA
