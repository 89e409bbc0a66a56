// The ops that pack weights and multiply by them.
#pragma once

#include "common/op.h"
#include "common/tensor.h"

namespace backend_plugin {

void pack_weight(const Tensor& packed, const Tensor& weight);

void survey_weight(const Tensor& index, const Tensor& weight);

void compact_weight(const Tensor& packed, const Tensor& weight);

void quantize_weight(const Tensor& codes, const Tensor& scales, const Tensor& block_scales,
                     const Tensor& weight, const OptionalTensor& levels);

void weight_rows(const Tensor& out, const Tensor& packed, const Tensor& indices, int64_t outputs,
                 const OptionalTensor& format);

void linear(const Tensor& out, const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
            int64_t inputs, const OptionalTensor& format);

void fused_linear(const Tensor& out, const Tensor& x, const Tensor& packed,
                  const OptionalTensor& bias, int64_t inputs, const OptionalTensor& format,
                  int64_t fusion, int64_t activation, const OptionalTensor& addend);

void head_linear(const Tensor& out, const Tensor& x, const Tensor& packed, int64_t inputs,
                 const OptionalTensor& format);

template <typename Visitor>
void for_each_linear_op(Visitor&& visit) {
  visit("pack_weight", "(Tensor(a!) packed, Tensor weight) -> ()", Op<pack_weight>{});
  visit("survey_weight", "(Tensor(a!) index, Tensor weight) -> ()", Op<survey_weight>{});
  visit("compact_weight", "(Tensor(a!) packed, Tensor weight) -> ()", Op<compact_weight>{});
  visit("quantize_weight",
        "(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) block_scales, Tensor weight, "
        "Tensor? levels) -> ()",
        Op<quantize_weight>{});
  visit("weight_rows",
        "(Tensor(a!) out, Tensor packed, Tensor indices, int outputs, Tensor? format=None) -> ()",
        Op<weight_rows>{});
  visit("linear",
        "(Tensor(a!) out, Tensor x, Tensor packed, Tensor? bias, int inputs, Tensor? format=None) "
        "-> ()",
        Op<linear>{});
  visit("fused_linear",
        "(Tensor(a!) out, Tensor x, Tensor packed, Tensor? bias, int inputs, Tensor? format, "
        "int fusion, int activation, Tensor? addend) -> ()",
        Op<fused_linear>{});
  visit("head_linear",
        "(Tensor(a!) out, Tensor x, Tensor packed, int inputs, Tensor? format=None) -> ()",
        Op<head_linear>{});
}

}  // namespace backend_plugin
