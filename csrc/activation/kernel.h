// Activations of one row.
#pragma once

#include "activation/kind.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// Every activation but the sigmoid is x times a gate between 0 and 1.
SIMD_INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  if (activation == Activation::kGelu) return x * normal_cdf(x);
  if (activation == Activation::kSigmoid) return sigmoid(x);
  // GELU's tanh approximation has the gate (1 + tanh(u)) / 2, which equals sigmoid(2 u).
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912f;
  return x * sigmoid(kTwiceRootOfTwoOverPi * fma(0.044715f * x * x, x, x));
}

template <typename T>
[[gnu::flatten]] void activation_row(void* out, const void* x, int64_t size,
                                     Activation activation) {
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec value = load(static_cast<const T*>(x) + at, count);
    store(static_cast<T*>(out) + at, activate(value, activation), count);
  });
}

// Sets `out` to the activation of the first half of `x`, times the second half.
template <typename T>
[[gnu::flatten]] void gated_activation_row(void* out_row, const void* x_row, int64_t size,
                                           Activation activation) {
  T* out = static_cast<T*>(out_row);
  const T* x = static_cast<const T*>(x_row);
  for_each_vector(size, [&](int64_t at, int count) {
    store(out + at, activate(load(x + at, count), activation) * load(x + size + at, count), count);
  });
}

}  // namespace backend_plugin::ISA
