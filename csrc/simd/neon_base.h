// What the NEON instruction sets share: everything but their dot products.
#pragma once

#include <arm_neon.h>

#define SIMD_LANES 4
#include "simd/types.h"

namespace backend_plugin::ISA {

// NEON has 32 registers, but a panel is four vectors wide, so 20 sums make five rows of one panel.
// Products of bfloat16 pairs need no registers to widen them in, and leave room for a sixth.
constexpr int kTileRows = 4;
constexpr int kTileVectors = 4;
#ifdef SIMD_HAS_BF16_DOT
constexpr int kSumRegisters = 24;
#else
constexpr int kSumRegisters = 20;
#endif

SIMD_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
SIMD_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
SIMD_INLINE bool any_greater(Vec a, Vec b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }
SIMD_INLINE Vec round_to_whole(Vec x) { return vrndnq_f32(x); }
SIMD_INLINE Vec times_pow2(Vec x, Vec whole) {
  return x * (Vec)(((Words)vcvtq_s32_f32(whole) + 127) << 23);
}

SIMD_INLINE Words widen(Halves x) { return vmovl_u16(x); }
SIMD_INLINE Halves narrow(Words x) { return vmovn_u32(x); }
SIMD_INLINE Vec from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
SIMD_INLINE Halves to_float16(Vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
// GCC would convert these one lane at a time.
SIMD_INLINE Ints widen_bytes(Bytes x) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32((int32_t)x))));
}
SIMD_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }
SIMD_INLINE Words look_up(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
SIMD_INLINE Words interleave_first_halves(Words a, Words b) {
  return (Words)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
}
SIMD_INLINE Words interleave_second_halves(Words a, Words b) {
  return (Words)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
}

}  // namespace backend_plugin::ISA
