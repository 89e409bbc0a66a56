// AVX-512 (F, BW, DQ, VL). portable.h documents each function.
#pragma once

#include <immintrin.h>

#define SIMD_LANES 16
#include "simd/types.h"

namespace backend_plugin::ISA {

// AVX-512 has 32 registers, of which eight are left for operands. Attention's tile is four vectors
// wide, which are the 64 keys that it scores at a time.
constexpr int kTileRows = 4;
constexpr int kTileVectors = 4;
constexpr int kSumRegisters = 24;

SIMD_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SIMD_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
SIMD_INLINE bool any_greater(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }
SIMD_INLINE Vec round_to_whole(Vec x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
SIMD_INLINE Vec times_pow2(Vec x, Vec whole) { return _mm512_scalef_ps(x, whole); }

SIMD_INLINE Words widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
SIMD_INLINE Halves narrow(Words x) { return (Halves)_mm512_cvtepi32_epi16((__m512i)x); }
SIMD_INLINE Vec from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
SIMD_INLINE Halves to_float16(Vec x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_NO_EXC); }
SIMD_INLINE Ints widen_bytes(Bytes x) { return (Ints)_mm512_cvtepi8_epi32((__m128i)x); }
SIMD_INLINE Bytes low_bytes(Words x) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)x); }
SIMD_INLINE Words look_up(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
SIMD_INLINE Words interleave_first_halves(Words a, Words b) {
  return (Words)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b);
}
SIMD_INLINE Words interleave_second_halves(Words a, Words b) {
  return (Words)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b);
}

}  // namespace backend_plugin::ISA
