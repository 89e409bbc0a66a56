// The ops that turn logits into tokens.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

template <typename Visitor>
void for_each_sampling_op(Visitor&&) {}

}  // namespace backend_plugin
