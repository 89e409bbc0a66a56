#include "common/parallel.h"
#include "dispatch/kernels.h"
#include "ops.h"

namespace backend_plugin {

void add(const Tensor& out, const Tensor& x, const Tensor& y) {
  require_floating("x", x);
  const int64_t size = x.row_size();
  require_like("y", y, x, size);
  require_like("out", out, x, size);
  const auto add_rows = kernels_for(x.dtype).add_rows;
  parallel_for(x.rows(), size,
               [&](int64_t row) { add_rows(out.row(row), x.row(row), y.row(row), size); });
}

}  // namespace backend_plugin
