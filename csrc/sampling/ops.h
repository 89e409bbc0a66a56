// The ops that turn logits into tokens.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

void mask_logits(const Tensor& logits, const Tensor& rows, const Tensor& bitmasks);

void penalise_logits(const Tensor& logits, const Tensor& rows, const Tensor& starts,
                     const Tensor& seen, const Tensor& penalties);

void choose_tokens(const Tensor& tokens, const Tensor& best_logits, const Tensor& logits,
                   const Tensor& draws, bool keep_processed);

template <typename Visitor>
void for_each_sampling_op(Visitor&& visit) {
  visit("mask_logits", "(Tensor(a!) logits, Tensor rows, Tensor bitmasks) -> ()",
        Op<mask_logits>{});
  visit("penalise_logits",
        "(Tensor(a!) logits, Tensor rows, Tensor starts, Tensor seen, Tensor penalties) -> ()",
        Op<penalise_logits>{});
  visit("choose_tokens",
        "(Tensor(a!) tokens, Tensor(b!) best_logits, Tensor(c!) logits, Tensor draws, "
        "bool keep_processed) -> ()",
        Op<choose_tokens>{});
}

}  // namespace backend_plugin
