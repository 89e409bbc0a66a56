// RMSNorm, its gated form and LayerNorm, of one row.
#pragma once

#include "norm/kind.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// If there is a residual stream, the row is added to it first.
template <typename T>
[[gnu::flatten]] void rms_norm_row(void* out_row, const void* x_row, const void* weight_row,
                                   void* residual_row, int64_t size, float epsilon,
                                   float weight_offset) {
  T *out = static_cast<T*>(out_row), *residual = static_cast<T*>(residual_row);
  const T *x = static_cast<const T*>(x_row), *weight = static_cast<const T*>(weight_row);
  if (residual != nullptr) {
    for_each_vector(size, [&](int64_t at, int count) {
      store_like_torch(residual + at, load(residual + at, count) + load(x + at, count), count);
    });
    // The norm reads the sum back after it was rounded to T, as a model without this fusion does.
    x = residual;
  }
  Vec squares{};
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec value = load(x + at, count);
    squares = fma(value, value, squares);
  });
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
  for_each_vector(size, [&](int64_t at, int count) {
    Vec value = load(x + at, count) * scale;
    if (weight != nullptr) value *= load(weight + at, count) + weight_offset;
    store(out + at, value, count);
  });
}

template <typename T>
[[gnu::flatten]] void gated_rms_norm_row(void* out_row, const void* x_row, const void* gate_row,
                                         const void* weight_row, int64_t size, float epsilon,
                                         Gating gating) {
  const T *x = static_cast<const T*>(x_row), *weight = static_cast<const T*>(weight_row);
  const auto gated = [&](int64_t at, int count) {
    const Vec gate = load(static_cast<const T*>(gate_row) + at, count);
    const Vec open = sigmoid(gate);
    return load(x + at, count) * (gating == Gating::kSigmoidAfter ? open : gate * open);
  };
  Vec squares{};
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec value = gating == Gating::kSiluBefore ? gated(at, count) : load(x + at, count);
    squares = fma(value, value, squares);
  });
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
  for_each_vector(size, [&](int64_t at, int count) {
    store(static_cast<T*>(out_row) + at, gated(at, count) * scale * load(weight + at, count),
          count);
  });
}

// The variance is summed around the mean, in a second pass. Subtracting the squared mean from the
// mean square would lose most digits in a row whose mean is large.
template <typename T>
[[gnu::flatten]] void layer_norm_row(void* out_row, const void* x_row, const void* weight_row,
                                     const void* bias_row, int64_t size, float epsilon) {
  const T *x = static_cast<const T*>(x_row), *weight = static_cast<const T*>(weight_row);
  const T* bias = static_cast<const T*>(bias_row);
  Vec sum{}, squares{};
  for_each_vector(size, [&](int64_t at, int count) { sum += load(x + at, count); });
  const float mean = sum_lanes(sum) / size;
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec centred = lane_numbers() < count ? load(x + at, count) - mean : Vec{};
    squares = fma(centred, centred, squares);
  });
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
  for_each_vector(size, [&](int64_t at, int count) {
    Vec value = (load(x + at, count) - mean) * scale;
    if (weight != nullptr) value *= load(weight + at, count);
    if (bias != nullptr) value += load(bias + at, count);
    store(static_cast<T*>(out_row) + at, value, count);
  });
}

}  // namespace backend_plugin::ISA
