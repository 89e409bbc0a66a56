// What the ops of LoRA adapters hand to their kernels.
#pragma once

namespace backend_plugin {

struct LowRankKernels {};

}  // namespace backend_plugin
