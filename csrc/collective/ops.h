// The ops that exchange tensors between the ranks of one machine.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

void all_reduce(const Tensor& out, const Tensor& x, const Tensor& segment, const Tensor& member);

void all_gather(const Tensor& out, const Tensor& x, int64_t dim, const Tensor& segment,
                const Tensor& member);

template <typename Visitor>
void for_each_collective_op(Visitor&& visit) {
  visit("all_reduce", "(Tensor(a!) out, Tensor x, Tensor(b!) segment, Tensor member) -> ()",
        Op<all_reduce>{});
  visit("all_gather",
        "(Tensor(a!) out, Tensor x, int dim, Tensor(b!) segment, Tensor member) -> ()",
        Op<all_gather>{});
}

}  // namespace backend_plugin
