#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {

void rms_norm(const Tensor& out, const Tensor& x, const OptionalTensor& weight,
              const OptionalTensor& residual, double epsilon, double weight_offset) {
  require_floating("x", x);
  const int64_t size = x.row_size();
  require_like("out", out, x, size);
  if (weight) require_tensor("weight", *weight, x.dtype, {size});
  if (residual) require_like("residual", *residual, x, size);
  const auto normalise = kernels_for(x.dtype).rms_norm_row;
  parallel_for(x.rows(), size, [&](int64_t row) {
    normalise(out.row(row), x.row(row), weight ? weight->data : nullptr,
              residual ? residual->row(row) : nullptr, size, static_cast<float>(epsilon),
              static_cast<float>(weight_offset));
  });
}

void gated_rms_norm(const Tensor& out, const Tensor& x, const Tensor& gate, const Tensor& weight,
                    double epsilon, int64_t gating) {
  require_floating("x", x);
  require(x.rank >= 2, "x must be [..., groups, size], not ", x);
  const int64_t groups = x.sizes[x.rank - 2], size = x.row_size();
  require_like("gate", gate, x, size);
  require_like("out", out, x, size);
  require_tensor("weight", weight, x.dtype, {groups, size});
  require(gating >= 0 && gating < kGatings, "unknown gating ", gating);
  const auto normalise = kernels_for(x.dtype).gated_rms_norm_row;
  parallel_for(x.rows(), 2 * size, [&](int64_t row) {
    normalise(out.row(row), x.row(row), gate.row(row), weight.row(row % groups), size,
              static_cast<float>(epsilon), static_cast<Gating>(gating));
  });
}

void layer_norm(const Tensor& out, const Tensor& x, const OptionalTensor& weight,
                const OptionalTensor& bias, double epsilon) {
  require_floating("x", x);
  const int64_t size = x.row_size();
  require_like("out", out, x, size);
  if (weight) require_tensor("weight", *weight, x.dtype, {size});
  if (bias) require_tensor("bias", *bias, x.dtype, {size});
  const auto normalise = kernels_for(x.dtype).layer_norm_row;
  parallel_for(x.rows(), size, [&](int64_t row) {
    normalise(out.row(row), x.row(row), weight ? weight->data : nullptr,
              bias ? bias->data : nullptr, size, static_cast<float>(epsilon));
  });
}

}  // namespace backend_plugin
