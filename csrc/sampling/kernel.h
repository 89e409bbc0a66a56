// The passes over a row of logits.
#pragma once

#include "sampling/choose.h"
#include "sampling/problem.h"
#include "sampling/rules.h"

namespace backend_plugin::ISA {

constexpr SamplingKernels kSamplingKernels = {mask_row, penalise_row, choose_token};

}  // namespace backend_plugin::ISA
