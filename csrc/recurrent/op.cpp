// The recurrent ops: the convolution, the delta rules and the Mamba scans.
#include "dispatch/kernels.h"
#include "ops.h"
#include "recurrent/batch.h"

namespace backend_plugin {
namespace {

// These limits are far above any model's, and keep the kernels' sizes inside an int.
constexpr int64_t kMaxHeadSize = 4096, kMaxCount = 1 << 24;

RowTensor rows_of(const Tensor& tensor) { return {tensor.data, tensor.strides[tensor.rank - 2]}; }

const float* per_head(const char* name, const Tensor& tensor, int64_t heads) {
  require_tensor(name, tensor, DType::kFloat32, {heads});
  return tensor.as<float>();
}

// The names that an op gives its query, key and value, for error messages.
struct ScanNames {
  const char *query, *key, *value;
};

ScanProblem describe_scan(const ScanNames& names, const Tensor& out, const Tensor& query,
                          const Tensor& key, const Tensor& value, const Tensor& state) {
  require_floating(names.value, value);
  require_tensor(names.value, value, value.dtype, {kAnySize, kAnySize, kAnySize});
  const int64_t tokens = value.sizes[0], heads = value.sizes[1], value_size = value.sizes[2];
  require_tensor(names.key, key, value.dtype, {tokens, kAnySize, kAnySize});
  const int64_t key_heads = key.sizes[1], key_size = key.sizes[2];
  require_like(names.query, query, key, key_size);
  require_like("out", out, value, value_size);
  require(key_heads > 0 && heads % key_heads == 0 && heads <= kMaxCount, "the ", heads,
          " heads of ", names.value, " must be a multiple of the ", key_heads, " of ", names.key,
          ", up to ", kMaxCount);
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxHeadSize,
          "a head's sizes must be from 1 to ", kMaxHeadSize, ", not ", key_size, " and ",
          value_size);
  require_tensor("state", state, DType::kFloat32, {kAnySize, heads, key_size, value_size});
  require((key_size == 1 || state.strides[2] == value_size) &&
              (heads == 1 || state.strides[1] == key_size * value_size),
          "state must be contiguous within a slot");
  ScanProblem problem{};
  problem.out = heads_of(out);
  problem.query = heads_of(query);
  problem.key = heads_of(key);
  problem.value = heads_of(value);
  problem.state = state.as<float>();
  problem.slot_stride = state.strides[0];
  problem.group = static_cast<int>(heads / key_heads);
  problem.key_size = static_cast<int>(key_size);
  problem.value_size = static_cast<int>(value_size);
  return problem;
}

void add_decay_by_head(ScanProblem& problem, const Tensor& value, const Tensor& dt,
                       const Tensor& rate, const Tensor& dt_bias) {
  const int64_t heads = value.sizes[1];
  require_tensor("dt", dt, value.dtype, {value.sizes[0], heads});
  require_tensor("rate", rate, DType::kFloat32, {heads});
  require_tensor("dt_bias", dt_bias, DType::kFloat32, {heads});
  problem.dt = {dt.data, dt.strides[0], 1};
  problem.rate = {rate.data, 1};
  problem.dt_bias = {dt_bias.data, 1};
}

void run_scan(const ScanProblem& problem, const RecurrentBatch& batch, int64_t heads,
              void (*scan)(const ScanProblem&, const RecurrentTask&)) {
  batch.run(
      static_cast<int>(heads), problem.key_size * problem.value_size,
      [&](const RecurrentTask& task) { scan(problem, task); },
      static_cast<int>(ceil_div(problem.value_size, kMostStripColumns)));
}

}  // namespace

void causal_conv1d(const Tensor& out, const Tensor& x, const Tensor& weight,
                   const OptionalTensor& bias, const Tensor& state, const Tensor& query_starts,
                   const Tensor& read_slots, const Tensor& write_slots) {
  require_floating("x", x);
  require_tensor("x", x, x.dtype, {kAnySize, kAnySize});
  const int64_t channels = x.sizes[1];
  require(channels <= kMaxCount, "x may have at most ", kMaxCount, " channels, not ", channels);
  require_like("out", out, x, channels);
  require(out.data != x.data || x.rows() * channels == 0, "out must not be x");
  require_tensor("weight", weight, x.dtype, {kAnySize, channels});
  const int64_t width = weight.sizes[0];
  require(width > 0 && width <= kMaxConvWidth, "the width must be from 1 to ", kMaxConvWidth,
          ", not ", width);
  if (bias) require_tensor("bias", *bias, x.dtype, {channels});
  require_tensor("state", state, x.dtype, {kAnySize, width - 1, channels});
  const RecurrentBatch batch(x.sizes[0], state.sizes[0], query_starts, read_slots, write_slots);

  const ConvProblem problem{
      rows_of(out),   rows_of(x),       rows_of(weight),         bias ? bias->data : nullptr,
      rows_of(state), state.strides[0], static_cast<int>(width), static_cast<int>(channels)};
  const auto convolve = kernels_for(x.dtype).convolve;
  batch.run(
      static_cast<int>(ceil_div(channels, kConvSliceChannels)), kConvSliceChannels,
      [&](const RecurrentTask& task) { convolve(problem, task); }, kMostConvShares);
}

void gated_delta_rule(const Tensor& out, const Tensor& query, const Tensor& key,
                      const Tensor& value, const Tensor& dt, const Tensor& beta, const Tensor& rate,
                      const Tensor& dt_bias, const Tensor& state, const Tensor& query_starts,
                      const Tensor& read_slots, const Tensor& write_slots) {
  ScanProblem problem = describe_scan({"query", "key", "value"}, out, query, key, value, state);
  add_decay_by_head(problem, value, dt, rate, dt_bias);
  require_like("beta", beta, dt, dt.row_size());
  problem.beta = rows_of(beta);
  problem.beta_scale = 1.0f;
  run_scan(problem, {value.sizes[0], state.sizes[0], query_starts, read_slots, write_slots},
           value.sizes[1], kernels_for(value.dtype).scan_gated_delta);
}

void general_delta_rule(const Tensor& out, const Tensor& query, const Tensor& key,
                        const Tensor& value, const Tensor& dt, const Tensor& beta,
                        const Tensor& rate, const Tensor& dt_bias, double beta_scale,
                        const Tensor& state, const Tensor& query_starts, const Tensor& read_slots,
                        const Tensor& write_slots) {
  ScanProblem problem = describe_scan({"query", "key", "value"}, out, query, key, value, state);
  const int64_t tokens = value.sizes[0], heads = value.sizes[1];
  require_tensor("dt", dt, value.dtype, {tokens, heads, kAnySize});
  const int64_t paces = dt.sizes[2];
  require(paces == 1 || paces == problem.key_size, "dt must have 1 or ", problem.key_size,
          " numbers for each head, not ", paces);
  require_tensor("rate", rate, DType::kFloat32, {heads, paces});
  require_tensor("dt_bias", dt_bias, DType::kFloat32, {heads, paces});
  require_tensor("beta", beta, value.dtype, {tokens, heads});
  problem.dt = heads_of(dt);
  problem.rate = rows_of(rate);
  problem.dt_bias = rows_of(dt_bias);
  problem.beta = rows_of(beta);
  problem.beta_scale = static_cast<float>(beta_scale);
  const Kernels& kernels = kernels_for(value.dtype);
  run_scan(problem, {tokens, state.sizes[0], query_starts, read_slots, write_slots}, heads,
           paces == 1 ? kernels.scan_gated_delta : kernels.scan_delta_by_row);
}

void mamba1_scan(const Tensor& out, const Tensor& x, const Tensor& b, const Tensor& c,
                 const Tensor& dt, const Tensor& rate, const Tensor& dt_bias, const Tensor& skip,
                 const Tensor& state, const Tensor& query_starts, const Tensor& read_slots,
                 const Tensor& write_slots) {
  require_floating("x", x);
  require_tensor("x", x, x.dtype, {kAnySize, kAnySize});
  const int64_t tokens = x.sizes[0], channels = x.sizes[1];
  require(channels <= kMaxCount, "x may have at most ", kMaxCount, " channels, not ", channels);
  require_like("out", out, x, channels);
  require_like("dt", dt, x, channels);
  require_tensor("b", b, x.dtype, {tokens, kAnySize});
  const int64_t size = b.sizes[1];
  require(size > 0 && size <= kMaxHeadSize, "the state size must be from 1 to ", kMaxHeadSize,
          ", not ", size);
  require_like("c", c, b, size);
  require_tensor("rate", rate, DType::kFloat32, {size, channels});
  require_tensor("state", state, DType::kFloat32, {kAnySize, size, channels});
  const Mamba1Problem problem{rows_of(out),
                              rows_of(x),
                              rows_of(b),
                              rows_of(c),
                              rows_of(dt),
                              rows_of(rate),
                              per_head("dt_bias", dt_bias, channels),
                              per_head("skip", skip, channels),
                              rows_of(state),
                              state.strides[0],
                              static_cast<int>(size),
                              static_cast<int>(channels)};
  const RecurrentBatch batch(tokens, state.sizes[0], query_starts, read_slots, write_slots);
  const auto scan = kernels_for(x.dtype).scan_mamba1;
  batch.run(static_cast<int>(ceil_div(channels, kMamba1SliceChannels)), size * kMamba1SliceChannels,
            [&](const RecurrentTask& task) { scan(problem, task); });
}

void mamba2_scan(const Tensor& out, const Tensor& x, const Tensor& b, const Tensor& c,
                 const Tensor& dt, const Tensor& rate, const Tensor& dt_bias, const Tensor& skip,
                 const Tensor& state, const Tensor& query_starts, const Tensor& read_slots,
                 const Tensor& write_slots) {
  ScanProblem problem = describe_scan({"c", "b", "x"}, out, c, b, x, state);
  add_decay_by_head(problem, x, dt, rate, dt_bias);
  problem.skip = per_head("skip", skip, x.sizes[1]);
  run_scan(problem, {x.sizes[0], state.sizes[0], query_starts, read_slots, write_slots}, x.sizes[1],
           kernels_for(x.dtype).scan_mamba2);
}

}  // namespace backend_plugin
