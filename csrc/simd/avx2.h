// AVX2 with FMA and F16C. portable.h documents each function.
#pragma once

#include <immintrin.h>

#define SIMD_LANES 8
#include "simd/types.h"

namespace backend_plugin::ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;
constexpr int kSumRegisters = 12;

// With the intrinsic, GCC moves sums between registers and spills a full tile.
SIMD_INLINE Vec fma(Vec a, Vec b, Vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}
SIMD_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SIMD_INLINE bool any_greater(Vec a, Vec b) { return _mm256_movemask_ps((Vec)(a > b)) != 0; }
SIMD_INLINE Vec round_to_whole(Vec x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
SIMD_INLINE Vec times_pow2(Vec x, Vec whole) {
  return x * (Vec)(((Words)_mm256_cvtps_epi32(whole) + 127) << 23);
}

SIMD_INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
SIMD_INLINE Halves narrow(Words x) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}
SIMD_INLINE Vec from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
SIMD_INLINE Halves to_float16(Vec x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_NO_EXC); }

}  // namespace backend_plugin::ISA
