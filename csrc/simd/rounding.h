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

// The magnitudes are compared as integers, among which a NaN is the largest. A NaN therefore
// becomes the scale and shows in the result, instead of being rounded away.
template <typename T>
SIMD_INLINE float largest_magnitude(const T* x, int64_t size) {
  const auto larger = [](Vec a, Vec b) { return (Vec)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); };
  Vec largest{};
  for_each_vector(size, [&](int64_t at, int count) {
    largest = larger(largest, (Vec)((Words)load(x + at, count) & 0x7fffffff));
  });
  return reduce_lanes(largest, larger);
}

// Raises a zero or subnormal scale to the smallest normal float, which is safe to divide by.
SIMD_INLINE float at_least_normal(float scale) { return scale < 0x1p-126f ? 0x1p-126f : scale; }

struct Rounding {
  float scale;
  int32_t sum;  // of the codes
};

// Quantizes symmetrically, to codes from -127 to 127. dot_quads relies on there being no -128.
template <typename T>
SIMD_INLINE Rounding round_to_bytes(int8_t* codes, const T* x, int64_t size) {
  const float scale = at_least_normal(largest_magnitude(x, size) / 127);
  Words sums{};
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec scaled = load(x + at, count) / scale;
    store_bytes(codes + at, scaled, count);
    sums += whole_numbers(scaled);
  });
  const auto add = [](Vec a, Vec b) { return (Vec)((Words)a + (Words)b); };
  const float sum_bits = reduce_lanes((Vec)sums, add);
  return {scale, scale < __builtin_inff() ? load_bits<int32_t>(&sum_bits) : 0};
}

}  // namespace backend_plugin::ISA
