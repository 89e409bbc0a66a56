// The ops that exchange tensors between the ranks of one machine.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

template <typename Visitor>
void for_each_collective_op(Visitor&&) {}

}  // namespace backend_plugin
