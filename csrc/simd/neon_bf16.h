// NEON with the extensions for bfloat16 and for matrices of bytes, as from Graviton3 on. portable.h
// and squares.h document each function.
#pragma once

#define SIMD_HAS_BF16_DOT
#define SIMD_HAS_SQUARES
#include "simd/neon_base.h"

namespace backend_plugin::ISA {

// With the intrinsic, GCC 12 builds a constant operand as if it were float16.
SIMD_INLINE Vec dot_pairs(Words a, Words b, Vec sum) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

SIMD_INLINE Halves to_bfloat16(Vec x) { return (Halves)vcvt_bf16_f32(x); }

SIMD_INLINE Words to_pairs(Vec first, Vec second) {
  return (Words)vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second);
}

// The forms of sdot and smmla with one unsigned operand take the weights as they are stored.
constexpr int kQuadSums = 24;
constexpr bool kSignedQuads = false;

SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
  return vusdotq_s32(sum, (uint8x16_t)weights, (int8x16_t)inputs);
}

SIMD_INLINE Vec multiply_squares(Words weights, Words inputs, Vec sum) {
  return vbfmmlaq_f32(sum, (bfloat16x8_t)weights, (bfloat16x8_t)inputs);
}

SIMD_INLINE Ints multiply_squares(Words weights, Words inputs, Ints sum) {
  return vusmmlaq_s32(sum, (uint8x16_t)weights, (int8x16_t)inputs);
}

}  // namespace backend_plugin::ISA
