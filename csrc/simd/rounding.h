// Rounds a run of floats to 8-bit integers that share a scale.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

SIMD_INLINE Words whole_numbers(Vec x) {
  return (Words)(x + kRoundingBias) - (Words)splat(kRoundingBias);
}

SIMD_INLINE void store_bytes(int8_t* target, Vec x, int count) {
  const Bytes bytes = low_bytes(whole_numbers(x));
  __builtin_memcpy(target, &bytes, count);
}

// Magnitudes are compared as integers, among which a NaN is the largest. A NaN therefore becomes
// the scale and shows in the result, instead of being rounded away.
SIMD_INLINE Words larger_magnitude(Words a, Words b) { return (Ints)a > (Ints)b ? a : b; }

template <typename T>
SIMD_INLINE float largest_magnitude(const T* x, int64_t size) {
  const auto larger = [](Vec a, Vec b) { return (Vec)larger_magnitude((Words)a, (Words)b); };
  Vec largest{};
  for_each_vector(size, [&](int64_t at, int count) {
    largest = larger(largest, (Vec)((Words)load(x + at, count) & 0x7fffffff));
  });
  return reduce_lanes(largest, larger);
}

constexpr float kSmallestNormal = 0x1p-126f;

// Raises a zero or subnormal scale to one that is safe to divide by.
SIMD_INLINE float at_least_normal(float scale) {
  return scale < kSmallestNormal ? kSmallestNormal : scale;
}

// Quantizes symmetrically, to codes from -127 to 127, and returns their scale. dot_quads relies on
// there being no -128.
template <typename T>
SIMD_INLINE float round_to_bytes(int8_t* codes, const T* x, int64_t size) {
  const float scale = at_least_normal(largest_magnitude(x, size) / 127);
  for_each_vector(size, [&](int64_t at, int count) {
    store_bytes(codes + at, load(x + at, count) / scale, count);
  });
  return scale;
}

}  // namespace backend_plugin::ISA
