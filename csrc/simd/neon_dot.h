// NEON with sdot, as on Graviton2 and Ampere Altra. portable.h documents each function.
#pragma once

#include "simd/neon_base.h"

namespace backend_plugin::ISA {

constexpr int kQuadSums = 24;
constexpr bool kSignedQuads = true;

SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
}

}  // namespace backend_plugin::ISA
