#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {

void activate(const Tensor& out, const Tensor& x, int64_t activation) {
  require_floating("x", x);
  const int64_t size = x.row_size();
  require_like("out", out, x, size);
  require(activation >= 0 && activation < kActivations, "unknown activation ", activation);
  const auto apply = kernels_for(x.dtype).activation_row;
  parallel_for(x.rows(), size, [&](int64_t row) {
    apply(out.row(row), x.row(row), size, static_cast<Activation>(activation));
  });
}

void gated_activation(const Tensor& out, const Tensor& x, int64_t activation) {
  require_floating("x", x);
  require(x.row_size() % 2 == 0, "x must have an even last dimension, not ", x);
  const int64_t size = x.row_size() / 2;
  require_like("out", out, x, size);
  require(activation >= 0 && activation < kGatedActivations, "unknown activation ", activation);
  const auto apply = kernels_for(x.dtype).gated_activation_row;
  parallel_for(x.rows(), x.row_size(), [&](int64_t row) {
    apply(out.row(row), x.row(row), size, static_cast<Activation>(activation));
  });
}

}  // namespace backend_plugin
