// The ops of LoRA adapters.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

void add_low_rank(const Tensor& out, const Tensor& x, const Tensor& packed, const Tensor& ranks,
                  const Tensor& part_outputs, const Tensor& slots);

template <typename Visitor>
void for_each_low_rank_op(Visitor&& visit) {
  visit("add_low_rank",
        "(Tensor(a!) out, Tensor x, Tensor packed, Tensor ranks, Tensor part_outputs, "
        "Tensor slots) -> ()",
        Op<add_low_rank>{});
}

}  // namespace backend_plugin
