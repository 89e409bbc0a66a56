// Activations of one row.
#pragma once

#include "activation/kind.h"
#include "simd/math.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

// GELU for a result in bfloat16, which rounds by up to 4e-3. It is max(x, 0) - |x| Q(|x|), where Q
// is the normal distribution's tail. The polynomial is a minimax fit of log2(Q) up to 6, from where
// on the second term is below 1e-8. The relative error is 2e-4.
SIMD_INLINE Vec coarse_gelu(Vec x) {
  const Vec negative = max(splat(-6.0f), (Vec)((Words)x | 0x80000000));
  const Vec log_tail = polynomial(negative, 2.29900591e-05f, 0.000611100122f, 0.00719556717f,
                                  0.0511853457f, -0.461271903f, 1.15017428f, -1.00006478f);
  return fma(negative, exp2<true>(log_tail), max(Vec{}, x));
}

// Every activation but the sigmoid is x times a gate between 0 and 1. The result is stored as T.
template <typename T = float>
SIMD_INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  if (activation == Activation::kGelu && Dot<T>::kPack == 2) return coarse_gelu(x);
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
    store(static_cast<T*>(out) + at, activate<T>(value, activation), count);
  });
}

// Sets `out` to the activation of the first half of `x`, times the second half.
template <typename T>
[[gnu::flatten]] void gated_activation_row(void* out_row, const void* x_row, int64_t size,
                                           Activation activation) {
  T* out = static_cast<T*>(out_row);
  const T* x = static_cast<const T*>(x_row);
  for_each_vector(size, [&](int64_t at, int count) {
    store(out + at, activate<T>(load(x + at, count), activation) * load(x + size + at, count),
          count);
  });
}

}  // namespace backend_plugin::ISA
