// The op choose_experts, which turns a router's logits into each token's experts and their weights.
#include <cmath>
#include <limits>

#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {
namespace {

constexpr int64_t kMaxExperts = 1 << 20;
constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);

// A group's merit is its best ranking. With a bias, as in DeepSeek-V3, it is the sum of its best
// two.
float merit_of(const float* ranking, int64_t size, bool adds_second) {
  float best = -std::numeric_limits<float>::infinity(), second = best;
  for (int64_t index = 0; index < size; ++index) {
    second = std::max(second, std::min(best, ranking[index]));
    best = std::max(best, ranking[index]);
  }
  return adds_second && size > 1 ? best + second : best;
}

}  // namespace

void choose_experts(const Tensor& chosen, const Tensor& weights, const Tensor& logits,
                    const OptionalTensor& bias, bool softmax, int64_t groups, int64_t kept_groups,
                    bool renormalize, double scale) {
  require_floating("logits", logits);
  require_tensor("logits", logits, logits.dtype, {kAnySize, kAnySize});
  const int64_t tokens = logits.sizes[0], experts = logits.sizes[1];
  require_tensor("chosen", chosen, DType::kInt64, {tokens, kAnySize});
  const int64_t choices = chosen.sizes[1];
  require(choices > 0 && choices <= experts && experts <= kMaxExperts, "a token cannot choose ",
          choices, " of ", experts, " experts");
  require_tensor("weights", weights, DType::kFloat32, {tokens, choices});
  if (bias) require_tensor("bias", *bias, DType::kFloat32, {experts});
  require(groups > 0 && experts % groups == 0, "the ", experts, " experts cannot form ", groups,
          " equal groups");
  require(kept_groups > 0 && kept_groups <= groups, "kept_groups must be from 1 to ", groups,
          ", not ", kept_groups);

  const int64_t room = ceil_div(experts, kLineFloats) * kLineFloats, group_size = experts / groups;
  const auto widen = kernels_for(logits.dtype).widen_row;
  const Kernels& kernels = kernels_for(DType::kFloat32);
  parallel_for(tokens, experts * choices, [&](int64_t token) {
    auto* scores = static_cast<float*>(thread_scratch(Scratch::kKernel, 4 * room * sizeof(float)));
    float *ranking = scores + room, *merits = ranking + room;
    auto* places = reinterpret_cast<int32_t*>(merits + room);
    widen(scores, logits.row(token), 1, experts);
    kernels.score_experts(scores, experts, softmax);
    kernels.combine_rows(ranking, scores, bias ? bias->data : scores, experts,
                         bias ? Arithmetic::kAdd : Arithmetic::kFirst);
    if (kept_groups < groups) {
      for (int64_t group = 0; group < groups; ++group) {
        merits[group] = merit_of(ranking + group * group_size, group_size, bias.has_value());
      }
      kernels.take_largest(places, groups, merits, groups);
      for (int64_t rank = kept_groups; rank < groups; ++rank) {
        std::fill_n(ranking + places[rank] * group_size, group_size,
                    -std::numeric_limits<float>::infinity());
      }
    }
    kernels.take_largest(places, choices, ranking, experts);
    float total = 0;
    for (int64_t choice = 0; choice < choices; ++choice) total += scores[places[choice]];
    for (int64_t choice = 0; choice < choices; ++choice) {
      reinterpret_cast<int64_t*>(chosen.row(token))[choice] = places[choice];
      reinterpret_cast<float*>(weights.row(token))[choice] =
          scores[places[choice]] / (renormalize ? total : 1.0f) * static_cast<float>(scale);
    }
  });
}

}  // namespace backend_plugin
