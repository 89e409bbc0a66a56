// The passes over a row of logits.
#pragma once

#include "sampling/problem.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

constexpr SamplingKernels kSamplingKernels = {};

}  // namespace backend_plugin::ISA
