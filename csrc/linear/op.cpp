// The ops linear, fused_linear and head_linear, which multiply activations by packed weights.
#include "dispatch/kernels.h"
#include "linear/multiply.h"
#include "ops.h"

namespace backend_plugin {
namespace {

void multiply_rows(const Tensor& out, const Tensor& x, const Tensor& packed,
                   const OptionalTensor& bias, int64_t inputs, const OptionalTensor& format,
                   const Fusion* fusion, const Tensor* operand) {
  require(x.row_size() == inputs, "x must have ", inputs, " in its last dimension, not ", x);
  require_like("out", out, x, out.row_size());
  const int64_t outputs = out.row_size() + (fusion ? fusion->first_output : 0), rows = x.rows();
  const MatrixShape shape =
      describe_packed("packed", packed, x.dtype, 1, outputs, inputs, read_format(format, packed));
  if (bias) require_tensor("bias", *bias, x.dtype, {outputs});

  std::vector<char*> addresses(3 * rows);
  char **x_rows = addresses.data(), **out_rows = x_rows + rows;
  char** operand_rows = operand == nullptr ? nullptr : operand == &out ? out_rows : out_rows + rows;
  for (int64_t row = 0; row < rows; ++row) {
    x_rows[row] = x.row(row);
    out_rows[row] = out.row(row);
    if (operand != nullptr) operand_rows[row] = operand->row(row);
  }
  const void* bias_data = bias ? bias->data : nullptr;
  multiply(x.dtype, shape,
           {{packed.data, bias_data, x_rows, out_rows, rows, false, fusion, operand_rows}});
}

}  // namespace

void linear(const Tensor& out, const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
            int64_t inputs, const OptionalTensor& format) {
  require_floating("x", x);
  require_floating("out", out);
  multiply_rows(out, x, packed, bias, inputs, format, nullptr, nullptr);
}

void fused_linear(const Tensor& out, const Tensor& x, const Tensor& packed,
                  const OptionalTensor& bias, int64_t inputs, const OptionalTensor& format,
                  int64_t kind, int64_t activation, const OptionalTensor& addend) {
  require_floating("x", x);
  require_floating("out", out);
  require(kind >= 0 && kind <= Fusion::kAdd, "unknown fusion ", kind);
  require(activation >= 0 && activation < kActivations, "unknown activation ", activation);
  require(addend.has_value() == (kind == Fusion::kAdd),
          "only an addition has an addend, and needs it");
  if (addend) require_like("addend", *addend, x, out.row_size());
  const bool gated = kind == Fusion::kGate;
  require(!gated || out.row_size() % kPanelOutputs == 0,
          "with a gate, out must have a multiple of ", kPanelOutputs,
          " in its last dimension, not ", out);
  const Fusion fusion{static_cast<Fusion::Kind>(kind), static_cast<Activation>(activation),
                      gated ? static_cast<int>(out.row_size()) : 0,
                      kernels_for(x.dtype).finish_fused};
  multiply_rows(out, x, packed, bias, inputs, format, &fusion,
                gated    ? &out
                : addend ? &*addend
                         : nullptr);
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
