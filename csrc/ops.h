// Declares every op and its torch schema. An op writes into tensors that it is given and returns
// nothing, which lets a replay call it again on the same memory. docs/ops.md describes the
// arguments.
#pragma once

#include "collective/ops.h"
#include "common/op.h"
#include "common/tensor.h"
#include "linear/ops.h"
#include "sampling/ops.h"

namespace backend_plugin {

void write_kv_cache(const Tensor& cache, const Tensor& key, const Tensor& value,
                    const Tensor& slots);

void paged_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                     const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
                     double scale, int64_t window, double soft_cap, const OptionalTensor& sinks,
                     const OptionalTensor& alibi_slopes);

void lookahead_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                         const Tensor& lookahead, const Tensor& block_table,
                         const Tensor& query_starts, const Tensor& seq_lens, double scale,
                         int64_t window, double soft_cap, const OptionalTensor& sinks,
                         const OptionalTensor& alibi_slopes);

void encoder_attention(const Tensor& out, const Tensor& query, const Tensor& key,
                       const Tensor& value, const Tensor& query_starts, double scale,
                       int64_t window);

void write_latent_cache(const Tensor& cache, const Tensor& latent, const Tensor& slots);

void latent_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                      const Tensor& block_table, const Tensor& query_starts, const Tensor& seq_lens,
                      double scale);

void choose_keys(const Tensor& chosen, const Tensor& query, const Tensor& weights,
                 const Tensor& cache, const Tensor& block_table, const Tensor& query_starts,
                 const Tensor& seq_lens);

void sparse_latent_attention(const Tensor& out, const Tensor& query, const Tensor& cache,
                             const Tensor& chosen, const Tensor& block_table,
                             const Tensor& query_starts, const Tensor& seq_lens, double scale);

void rms_norm(const Tensor& out, const Tensor& x, const OptionalTensor& weight,
              const OptionalTensor& residual, double epsilon, double weight_offset);

void layer_norm(const Tensor& out, const Tensor& x, const OptionalTensor& weight,
                const OptionalTensor& bias, double epsilon);

void gated_rms_norm(const Tensor& out, const Tensor& x, const Tensor& gate, const Tensor& weight,
                    double epsilon, int64_t gating);

void elementwise(const Tensor& out, const Tensor& x, const OptionalTensor& y, double scalar,
                 int64_t arithmetic);

void gather_rows(const Tensor& out, const Tensor& table, const Tensor& indices);

void rotary_embedding(const Tensor& positions, const Tensor& query, const OptionalTensor& key,
                      const Tensor& cos_sin, int64_t head_size, bool neox_style);

void multi_axis_rotary_embedding(const Tensor& positions, const Tensor& axes, const Tensor& query,
                                 const OptionalTensor& key, const Tensor& cos_sin,
                                 int64_t head_size, bool neox_style);

void activate(const Tensor& out, const Tensor& x, int64_t activation);

void gated_activation(const Tensor& out, const Tensor& x, int64_t activation);

void add_low_rank(const Tensor& out, const Tensor& x, const Tensor& packed, const Tensor& ranks,
                  const Tensor& part_outputs, const Tensor& slots);

void choose_experts(const Tensor& chosen, const Tensor& weights, const Tensor& logits,
                    const OptionalTensor& bias, bool softmax, int64_t groups, int64_t kept_groups,
                    bool renormalize, double scale);

void mix_experts(const Tensor& out, const Tensor& x, const Tensor& up, const Tensor& down,
                 const OptionalTensor& up_bias, const OptionalTensor& down_bias,
                 const Tensor& chosen, const Tensor& weights, int64_t hidden, int64_t inner,
                 int64_t activation, const OptionalTensor& format,
                 const OptionalTensor& down_format);

void causal_conv1d(const Tensor& out, const Tensor& x, const Tensor& weight,
                   const OptionalTensor& bias, const Tensor& state, const Tensor& query_starts,
                   const Tensor& read_slots, const Tensor& write_slots);

void gated_delta_rule(const Tensor& out, const Tensor& query, const Tensor& key,
                      const Tensor& value, const Tensor& dt, const Tensor& beta, const Tensor& rate,
                      const Tensor& dt_bias, const Tensor& state, const Tensor& query_starts,
                      const Tensor& read_slots, const Tensor& write_slots);

void general_delta_rule(const Tensor& out, const Tensor& query, const Tensor& key,
                        const Tensor& value, const Tensor& dt, const Tensor& beta,
                        const Tensor& rate, const Tensor& dt_bias, double beta_scale,
                        const Tensor& state, const Tensor& query_starts, const Tensor& read_slots,
                        const Tensor& write_slots);

void mamba1_scan(const Tensor& out, const Tensor& x, const Tensor& b, const Tensor& c,
                 const Tensor& dt, const Tensor& rate, const Tensor& dt_bias, const Tensor& skip,
                 const Tensor& state, const Tensor& query_starts, const Tensor& read_slots,
                 const Tensor& write_slots);

void mamba2_scan(const Tensor& out, const Tensor& x, const Tensor& b, const Tensor& c,
                 const Tensor& dt, const Tensor& rate, const Tensor& dt_bias, const Tensor& skip,
                 const Tensor& state, const Tensor& query_starts, const Tensor& read_slots,
                 const Tensor& write_slots);

// Calls visit(name, schema, Op<function>) once per op. The schemas are public, so a new argument
// goes last and has a default.
template <typename Visitor>
void for_each_op(Visitor&& visit) {
  visit("write_kv_cache", "(Tensor(a!) cache, Tensor key, Tensor value, Tensor slots) -> ()",
        Op<write_kv_cache>{});
  visit("paged_attention",
        "(Tensor(a!) out, Tensor query, Tensor cache, Tensor block_table, Tensor query_starts, "
        "Tensor seq_lens, float scale, int window, float soft_cap, Tensor? sinks, "
        "Tensor? alibi_slopes) -> ()",
        Op<paged_attention>{});
  visit("lookahead_attention",
        "(Tensor(a!) out, Tensor query, Tensor cache, Tensor lookahead, Tensor block_table, "
        "Tensor query_starts, Tensor seq_lens, float scale, int window, float soft_cap, "
        "Tensor? sinks, Tensor? alibi_slopes) -> ()",
        Op<lookahead_attention>{});
  visit("encoder_attention",
        "(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor query_starts, "
        "float scale, int window) -> ()",
        Op<encoder_attention>{});
  visit("write_latent_cache", "(Tensor(a!) cache, Tensor latent, Tensor slots) -> ()",
        Op<write_latent_cache>{});
  visit("latent_attention",
        "(Tensor(a!) out, Tensor query, Tensor cache, Tensor block_table, Tensor query_starts, "
        "Tensor seq_lens, float scale) -> ()",
        Op<latent_attention>{});
  visit("choose_keys",
        "(Tensor(a!) chosen, Tensor query, Tensor weights, Tensor cache, Tensor block_table, "
        "Tensor query_starts, Tensor seq_lens) -> ()",
        Op<choose_keys>{});
  visit("sparse_latent_attention",
        "(Tensor(a!) out, Tensor query, Tensor cache, Tensor chosen, Tensor block_table, "
        "Tensor query_starts, Tensor seq_lens, float scale) -> ()",
        Op<sparse_latent_attention>{});
  visit("rms_norm",
        "(Tensor(a!) out, Tensor x, Tensor? weight, Tensor(b!)? residual, float epsilon, "
        "float weight_offset) -> ()",
        Op<rms_norm>{});
  visit("layer_norm",
        "(Tensor(a!) out, Tensor x, Tensor? weight, Tensor? bias, float epsilon) -> ()",
        Op<layer_norm>{});
  visit("gated_rms_norm",
        "(Tensor(a!) out, Tensor x, Tensor gate, Tensor weight, float epsilon, int gating) -> ()",
        Op<gated_rms_norm>{});
  visit("elementwise", "(Tensor(a!) out, Tensor x, Tensor? y, float scalar, int arithmetic) -> ()",
        Op<elementwise>{});
  visit("gather_rows", "(Tensor(a!) out, Tensor table, Tensor indices) -> ()", Op<gather_rows>{});
  visit("rotary_embedding",
        "(Tensor positions, Tensor(a!) query, Tensor(b!)? key, Tensor cos_sin, int head_size, "
        "bool neox_style) -> ()",
        Op<rotary_embedding>{});
  visit("multi_axis_rotary_embedding",
        "(Tensor positions, Tensor axes, Tensor(a!) query, Tensor(b!)? key, Tensor cos_sin, "
        "int head_size, bool neox_style) -> ()",
        Op<multi_axis_rotary_embedding>{});
  visit("activate", "(Tensor(a!) out, Tensor x, int activation) -> ()", Op<activate>{});
  visit("gated_activation", "(Tensor(a!) out, Tensor x, int activation) -> ()",
        Op<gated_activation>{});
  visit("add_low_rank",
        "(Tensor(a!) out, Tensor x, Tensor packed, Tensor ranks, Tensor part_outputs, "
        "Tensor slots) -> ()",
        Op<add_low_rank>{});
  visit("choose_experts",
        "(Tensor(a!) chosen, Tensor(b!) weights, Tensor logits, Tensor? bias, bool softmax, "
        "int groups, int kept_groups, bool renormalize, float scale) -> ()",
        Op<choose_experts>{});
  visit("mix_experts",
        "(Tensor(a!) out, Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
        "Tensor chosen, Tensor weights, int hidden, int inner, int activation, "
        "Tensor? format=None, Tensor? down_format=None) -> ()",
        Op<mix_experts>{});
  visit("causal_conv1d",
        "(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, Tensor(b!) state, "
        "Tensor query_starts, Tensor read_slots, Tensor write_slots) -> ()",
        Op<causal_conv1d>{});
  visit("gated_delta_rule",
        "(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor dt, Tensor beta, "
        "Tensor rate, Tensor dt_bias, Tensor(b!) state, Tensor query_starts, Tensor read_slots, "
        "Tensor write_slots) -> ()",
        Op<gated_delta_rule>{});
  visit("general_delta_rule",
        "(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor dt, Tensor beta, "
        "Tensor rate, Tensor dt_bias, float beta_scale, Tensor(b!) state, Tensor query_starts, "
        "Tensor read_slots, Tensor write_slots) -> ()",
        Op<general_delta_rule>{});
  visit("mamba1_scan",
        "(Tensor(a!) out, Tensor x, Tensor b, Tensor c, Tensor dt, Tensor rate, Tensor dt_bias, "
        "Tensor skip, Tensor(b!) state, Tensor query_starts, Tensor read_slots, "
        "Tensor write_slots) -> ()",
        Op<mamba1_scan>{});
  visit("mamba2_scan",
        "(Tensor(a!) out, Tensor x, Tensor b, Tensor c, Tensor dt, Tensor rate, Tensor dt_bias, "
        "Tensor skip, Tensor(b!) state, Tensor query_starts, Tensor read_slots, "
        "Tensor write_slots) -> ()",
        Op<mamba2_scan>{});
  for_each_collective_op(visit);
  for_each_linear_op(visit);
  for_each_sampling_op(visit);
}

}  // namespace backend_plugin
