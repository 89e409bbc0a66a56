// The work on one row that comes between an expert's two GEMMs, and after them.
#pragma once

#include "activation/kernel.h"
#include "experts/kind.h"

namespace backend_plugin::ISA {

// The models that use the clamped activations, such as gpt-oss, fix their limit at this value.
constexpr float kActivationLimit = 7.0f;

// The operands of max() are ordered so that both functions pass a NaN on.
SIMD_INLINE Vec limit_above(Vec x) { return -max(splat(-kActivationLimit), -x); }
SIMD_INLINE Vec limit_both_ways(Vec x) { return limit_above(max(splat(-kActivationLimit), x)); }

// Applies the activation in place. Its `size` results overwrite the start of the row.
template <typename T>
[[gnu::flatten]] void activate_expert_row(void* row_data, int64_t size, ExpertActivation kind) {
  if (kind <= ExpertActivation::kGeluTanh) {
    return gated_activation_row<T>(row_data, row_data, size, static_cast<Activation>(kind));
  }
  T* row = static_cast<T*>(row_data);
  for_each_vector(size, [&](int64_t at, int count) {
    Vec result;
    if (kind == ExpertActivation::kReluSquared) {
      const Vec positive = max(Vec{}, load(row + at, count));
      result = positive * positive;
    } else if (kind == ExpertActivation::kClampedSilu) {
      result = limit_above(activate(load(row + at, count), Activation::kSilu)) *
               limit_both_ways(load(row + size + at, count));
    } else {
      T gates[kLanes] = {}, ups[kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        gates[lane] = row[2 * (at + lane)];
        ups[lane] = row[2 * (at + lane) + 1];
      }
      const Vec gate = limit_above(load(gates));
      result = gate * sigmoid(1.702f * gate) * (limit_both_ways(load(ups)) + 1.0f);
    }
    store(row + at, result, count);
  });
}

// Sets `out` to the sum of weights[index] * rows[index], added in that order. `rows` is [row_count,
// size].
template <typename T>
[[gnu::flatten]] void mix_rows(void* out, const void* rows, const float* weights, int64_t row_count,
                               int64_t size) {
  for_each_vector(size, [&](int64_t at, int count) {
    Vec sum{};
    for (int64_t index = 0; index < row_count; ++index) {
      const Vec value = load(static_cast<const T*>(rows) + index * size + at, count);
      sum = fma(value, splat(weights[index]), sum);
    }
    store(static_cast<T*>(out) + at, sum, count);
  });
}

}  // namespace backend_plugin::ISA
