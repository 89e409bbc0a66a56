// What the sampling ops hand to their kernels.
#pragma once

namespace backend_plugin {

struct SamplingKernels {};

}  // namespace backend_plugin
