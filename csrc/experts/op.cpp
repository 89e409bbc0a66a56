// The op mix_experts. It groups the tokens by expert, so that each expert's weights are read once.
#include <numeric>

#include "common/parallel.h"
#include "common/scratch.h"
#include "dispatch/kernels.h"
#include "linear/multiply.h"
#include "ops.h"

namespace backend_plugin {
namespace {

// A batch whose intermediate rows would take more than this runs in several rounds. Each round
// reads the weights again, but the calling thread keeps its scratch memory for good, so that needs
// a limit.
constexpr int64_t kMaxRoundBytes = 128 << 20;

struct Projection {
  const Tensor& packed;
  const OptionalTensor& bias;
  MatrixShape shape;
};

// A pair is a token with one of its experts. Pairs are numbered token by token.
struct ExpertPairs {
  std::vector<int64_t> starts;  // of each expert in `pairs`, then the total
  std::vector<int64_t> pairs;
};

ExpertPairs group_by_expert(const Tensor& chosen, int64_t first, int64_t tokens, int64_t experts) {
  const int64_t choices = chosen.sizes[1];
  const auto for_each_pair = [&](const auto& body) {
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t* ids = chosen.as<int64_t>() + (first + token) * chosen.strides[0];
      for (int64_t choice = 0; choice < choices; ++choice)
        body(token * choices + choice, ids[choice]);
    }
  };
  ExpertPairs grouping{std::vector<int64_t>(experts + 1), std::vector<int64_t>(tokens * choices)};
  for_each_pair([&](int64_t, int64_t expert) { ++grouping.starts[expert + 1]; });
  std::partial_sum(grouping.starts.begin(), grouping.starts.end(), grouping.starts.begin());
  std::vector<int64_t> next = grouping.starts;
  for_each_pair([&](int64_t pair, int64_t expert) { grouping.pairs[next[expert]++] = pair; });
  return grouping;
}

// Runs one projection of every expert that has tokens. The rows of `x` and `out` are in the order
// of grouping.pairs.
void project(DType dtype, const Projection& projection, const ExpertPairs& grouping,
             const std::vector<char*>& x, const std::vector<char*>& out,
             const Fusion* gate = nullptr) {
  const Tensor& packed = projection.packed;
  std::vector<Product> products;
  products.reserve(std::min<int64_t>(packed.sizes[0], x.size()));
  for (int64_t expert = 0; expert < packed.sizes[0]; ++expert) {
    const int64_t first = grouping.starts[expert], rows = grouping.starts[expert + 1] - first;
    if (rows == 0) continue;
    products.push_back({packed.at(expert * packed.strides[0]),
                        projection.bias ? projection.bias->row(expert) : nullptr, &x[first],
                        &out[first], rows, false, gate, gate ? &out[first] : nullptr});
  }
  // The experts with the most tokens go first, so that small tasks even out the threads at the end.
  std::sort(products.begin(), products.end(),
            [](const Product& a, const Product& b) { return a.rows > b.rows; });
  multiply(dtype, projection.shape, products);
}

void require_experts(const Tensor& chosen, int64_t experts) {
  for (int64_t token = 0; token < chosen.sizes[0]; ++token) {
    for (int64_t choice = 0; choice < chosen.sizes[1]; ++choice) {
      const int64_t expert = chosen.as<int64_t>()[token * chosen.strides[0] + choice];
      require(expert >= 0 && expert < experts, "expert ", expert, " is outside the layer's ",
              experts, " experts");
    }
  }
}

}  // namespace

void mix_experts(const Tensor& out, const Tensor& x, const Tensor& up_packed,
                 const Tensor& down_packed, const OptionalTensor& up_bias,
                 const OptionalTensor& down_bias, const Tensor& chosen, const Tensor& weights,
                 int64_t hidden, int64_t inner, int64_t activation, const OptionalTensor& format,
                 const OptionalTensor& down_format) {
  require_floating("x", x);
  require_tensor("x", x, x.dtype, {kAnySize, hidden});
  require_like("out", out, x, hidden);
  require(activation >= 0 && activation < kExpertActivations, "unknown activation ", activation);
  const auto kind = static_cast<ExpertActivation>(activation);
  const Projection down{
      down_packed, down_bias,
      describe_packed("down", down_packed, x.dtype, kAnySize, hidden, inner,
                      read_format(down_format ? down_format : format, down_packed))};
  const int64_t tokens = x.sizes[0], experts = down_packed.sizes[0];
  const int64_t up_size = kind == ExpertActivation::kReluSquared ? inner : 2 * inner;
  const Projection up{up_packed, up_bias,
                      describe_packed("up", up_packed, x.dtype, experts, up_size, hidden,
                                      read_format(format, up_packed))};
  if (up_bias) require_tensor("up_bias", *up_bias, x.dtype, {experts, up_size});
  if (down_bias) require_tensor("down_bias", *down_bias, x.dtype, {experts, hidden});
  require_tensor("chosen", chosen, DType::kInt64, {tokens, kAnySize});
  const int64_t choices = chosen.sizes[1];
  require(choices > 0, "chosen must give each token an expert");
  require_tensor("weights", weights, DType::kFloat32, {tokens, choices});
  require_experts(chosen, experts);

  const Kernels& kernels = kernels_for(x.dtype);
  // The usual activations are applied as the first GEMM stores its results.
  const bool is_fused = activation < kGatedActivations && inner % kPanelOutputs == 0;
  const Fusion gate{Fusion::kGate, static_cast<Activation>(activation), static_cast<int>(inner),
                    kernels.finish_fused};
  const int64_t up_bytes = (is_fused ? inner : up_size) * x.element_bytes();
  const int64_t down_bytes = hidden * x.element_bytes();
  const int64_t rounds = ceil_div(tokens * choices * (up_bytes + down_bytes), kMaxRoundBytes);
  for (int64_t round = 0; round < rounds; ++round) {
    const int64_t first = tokens * round / rounds, count = tokens * (round + 1) / rounds - first;
    const int64_t pairs = count * choices;
    const ExpertPairs grouping = group_by_expert(chosen, first, count, experts);
    char* ups =
        static_cast<char*>(thread_scratch(Scratch::kShared, pairs * (up_bytes + down_bytes)));
    char* downs = ups + pairs * up_bytes;
    std::vector<char*> x_rows(pairs), up_rows(pairs), down_rows(pairs);
    for (int64_t index = 0; index < pairs; ++index) {
      x_rows[index] = x.row(first + grouping.pairs[index] / choices);
      up_rows[index] = ups + index * up_bytes;
      down_rows[index] = downs + grouping.pairs[index] * down_bytes;
    }
    project(x.dtype, up, grouping, x_rows, up_rows, is_fused ? &gate : nullptr);
    parallel_for(is_fused ? 0 : pairs, up_size,
                 [&](int64_t index) { kernels.activate_expert_row(up_rows[index], inner, kind); });
    project(x.dtype, down, grouping, up_rows, down_rows);
    parallel_for(count, choices * hidden, [&](int64_t token) {
      kernels.mix_rows(out.row(first + token), downs + token * choices * down_bytes,
                       weights.as<float>() + (first + token) * weights.strides[0], choices, hidden);
    });
  }
}

}  // namespace backend_plugin
