// The ops linear and head_linear, which multiply activations by packed weights.
#include "linear/multiply.h"
#include "ops.h"

namespace backend_plugin {

void linear(const Tensor& out, const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
            int64_t inputs, const OptionalTensor& format) {
  require_floating("x", x);
  require_floating("out", out);
  require(x.row_size() == inputs, "x must have ", inputs, " in its last dimension, not ", x);
  const int64_t outputs = out.row_size(), rows = x.rows();
  require_like("out", out, x, outputs);
  const MatrixShape shape =
      describe_packed("packed", packed, x.dtype, 1, outputs, inputs, read_format(format, packed));
  if (bias) require_tensor("bias", *bias, x.dtype, {outputs});

  std::vector<char*> addresses(2 * rows);
  char **x_rows = addresses.data(), **out_rows = x_rows + rows;
  for (int64_t row = 0; row < rows; ++row) {
    x_rows[row] = x.row(row);
    out_rows[row] = out.row(row);
  }
  multiply(x.dtype, shape, {{packed.data, bias ? bias->data : nullptr, x_rows, out_rows, rows}});
}

void head_linear(const Tensor& out, const Tensor& x, const Tensor& packed, int64_t inputs,
                 const OptionalTensor& format) {
  require_floating("x", x);
  require_tensor("x", x, x.dtype, {kAnySize, kAnySize, inputs});
  const int64_t tokens = x.sizes[0], heads = x.sizes[1];
  require_tensor("out", out, x.dtype, {tokens, heads, kAnySize});
  const MatrixShape shape = describe_packed("packed", packed, x.dtype, heads, out.sizes[2], inputs,
                                            read_format(format, packed));

  std::vector<char*> addresses(2 * tokens * heads);
  std::vector<Product> products;
  for (int64_t head = 0; head < heads; ++head) {
    char **x_rows = addresses.data() + 2 * tokens * head, **out_rows = x_rows + tokens;
    for (int64_t token = 0; token < tokens; ++token) {
      x_rows[token] = x.at(token * x.strides[0] + head * x.strides[1]);
      out_rows[token] = out.at(token * out.strides[0] + head * out.strides[1]);
    }
    products.push_back({packed.at(head * packed.strides[0]), nullptr, x_rows, out_rows, tokens});
  }
  multiply(x.dtype, shape, products);
}

}  // namespace backend_plugin
