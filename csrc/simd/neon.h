// AArch64 NEON, with no extension. portable.h documents each function.
#pragma once

#include "simd/neon_base.h"

namespace backend_plugin::ISA {

constexpr int kQuadSums = 16;
constexpr bool kSignedQuads = true;

// The sum of two products fits in 16 bits, because no input is -128: 2 * 128 * 127 < 2^15.
SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
  const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)inputs;
  return vpadalq_s16(sum,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

}  // namespace backend_plugin::ISA
