// What avx2.h and avx_vnni.h share: everything but the products of bytes.
#pragma once

#include <immintrin.h>

#define SIMD_LANES 8
#include "simd/types.h"

namespace backend_plugin::ISA {

// AVX2 has 16 registers. Twelve hold sums, two hold weights and one holds a broadcast activation.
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
SIMD_INLINE Ints widen_bytes(Bytes x) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x));
}
SIMD_INLINE Bytes low_bytes(Words x) {
  const auto halves = (__m128i)narrow(x & 0xff);
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
}
SIMD_INLINE Words look_up(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
SIMD_INLINE Words interleave_first_halves(Words a, Words b) {
  return (Words)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
}
SIMD_INLINE Words interleave_second_halves(Words a, Words b) {
  return (Words)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
}

}  // namespace backend_plugin::ISA
