// The ops of LoRA adapters.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

template <typename Visitor>
void for_each_low_rank_op(Visitor&&) {}

}  // namespace backend_plugin
