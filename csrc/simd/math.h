// Elementary functions on vectors. Every lane goes through the same instructions, with no library
// call and no scalar tail, so an element's result never depends on its position in the batch.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

constexpr float kLog2E = 1.44269504f;

// Evaluates a polynomial by Horner's rule. The coefficients run from the highest power down.
template <typename... Rest>
SIMD_INLINE Vec polynomial(Vec x, float highest, Rest... lower) {
  Vec sum = splat(highest);
  ((sum = fma(sum, x, splat(lower))), ...);
  return sum;
}

// Returns 2^x for x up to 127. No result is below 2^-100, which avoids the subnormals that some
// CPUs process slowly.
// The polynomials are minimax fits on [-0.5, 0.5], with relative errors of 1e-4 and 2e-9.
template <bool kCoarse = false>
SIMD_INLINE Vec exp2(Vec x) {
  x = max(splat(-100.0f), x);
  const Vec whole = round_to_whole(x);
  const Vec rest = x - whole;
  if constexpr (kCoarse) {
    return times_pow2(polynomial(rest, 0.0550089309f, 0.242210969f, 0.693282928f, 1.0f), whole);
  } else {
    return times_pow2(polynomial(rest, 0.000153533621f, 0.00133988746f, 0.00961843736f,
                                 0.0555033247f, 0.240226479f, 0.693147203f, 1.0f),
                      whole);
  }
}

// Returns exactly 2^whole for a whole number up to 0, or zero where that would be subnormal.
SIMD_INLINE Vec pow2(float whole) {
  return whole >= -126.0f ? times_pow2(splat(1.0f), splat(whole)) : Vec{};
}

SIMD_INLINE Vec sigmoid(Vec x) {
  // The clamp keeps the exponential finite: e^80 is about 2^115.
  return 1.0f / (1.0f + exp2(max(splat(-80.0f), x) * -kLog2E));
}

// Computes max(x, 0) + log(1 + t), with t = e^-|x|. The logarithm is 2 atanh(z) for z = t / (2 +
// t), which is at most 1/3, so that eight terms of the series leave a relative error of 2e-9.
SIMD_INLINE Vec softplus(Vec x) {
  const Vec t = exp2(max(-x, x) * -kLog2E), z = t / (2.0f + t);
  const Vec series = polynomial(z * z, 1.0f / 15, 1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7,
                                1.0f / 5, 1.0f / 3, 1.0f);
  return fma(z + z, series, max(Vec{}, x));
}

SIMD_INLINE Vec tanh(Vec x) { return fma(sigmoid(x + x), splat(2.0f), splat(-1.0f)); }

// The normal distribution's CDF, from formula 7.1.26 of Abramowitz and Stegun (error 1.5e-7).
SIMD_INLINE Vec normal_cdf(Vec x) {
  const Vec z = max(-x, x) * 0.707106781f;
  const Vec t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  const Vec series =
      polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.0f);
  const Vec tail = 0.5f * series * exp2(z * z * -kLog2E);
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace backend_plugin::ISA
