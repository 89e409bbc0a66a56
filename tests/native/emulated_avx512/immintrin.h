// Stands in for the AVX-512 intrinsics that csrc/simd uses, lane by lane as Intel defines them.
// It checks the 16-lane kernels' logic on any CPU. It says nothing about their speed.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16)));

enum { _MM_FROUND_NO_EXC = 8, _CMP_GT_OQ = 30 };

#define LANEWISE(Result, expression)                     \
  Result result;                                         \
  for (int i = 0; i < 16; ++i) result[i] = (expression); \
  return result
// Out of line and unchecked, or a sanitizer build takes many minutes to compile.
#define INTRINSIC [[gnu::noinline, gnu::no_sanitize("address", "undefined")]] inline

namespace emulated {

template <typename To, typename From>
To reinterpret(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// The bfloat16 instructions read and write subnormals as zero.
inline float flush(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

inline float from_bfloat16(uint16_t bits) {
  return flush(reinterpret<float>(uint32_t{bits} << 16));
}

inline uint16_t to_bfloat16(float x) {
  const auto bits = reinterpret<uint32_t>(flush(x));
  return std::isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float add_product(float sum, uint16_t a, uint16_t b) {
  return flush(std::fma(from_bfloat16(a), from_bfloat16(b), flush(sum)));
}

}  // namespace emulated

INTRINSIC __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  LANEWISE(__m512, std::fma(a[i], b[i], c[i]));
}
INTRINSIC __m512 _mm512_max_ps(__m512 a, __m512 b) { LANEWISE(__m512, a[i] > b[i] ? a[i] : b[i]); }
INTRINSIC __m512 _mm512_roundscale_ps(__m512 x, int) { LANEWISE(__m512, std::nearbyint(x[i])); }
INTRINSIC __m512 _mm512_scalef_ps(__m512 x, __m512 power) {
  LANEWISE(__m512, x[i] * std::exp2(std::floor(power[i])));
}
INTRINSIC uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] > b[i]) << i;
  return mask;
}

INTRINSIC __m512i _mm512_cvtepu16_epi32(__m256i x) { LANEWISE(__m512i, x[i]); }
INTRINSIC __m256i _mm512_cvtepi32_epi16(__m512i x) { LANEWISE(__m256i, x[i]); }
INTRINSIC __m512i _mm512_cvtepi8_epi32(__m128i x) { LANEWISE(__m512i, x[i]); }
INTRINSIC __m128i _mm512_cvtepi32_epi8(__m512i x) { LANEWISE(__m128i, x[i]); }
INTRINSIC __m512 _mm512_cvtph_ps(__m256i x) {
  LANEWISE(__m512, emulated::reinterpret<_Float16>(x[i]));
}
INTRINSIC __m256i _mm512_cvtps_ph(__m512 x, int) {
  LANEWISE(__m256i, emulated::reinterpret<uint16_t>(static_cast<_Float16>(x[i])));
}

// The odd element's product is added first.
INTRINSIC __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using emulated::add_product;
  LANEWISE(__m512,
           add_product(add_product(sum[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]));
}
INTRINSIC __m256i _mm512_cvtneps_pbh(__m512 x) { LANEWISE(__m256i, emulated::to_bfloat16(x[i])); }
// The second operand fills the low half.
INTRINSIC __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m512bh result;
  for (int i = 0; i < 32; ++i) result[i] = emulated::to_bfloat16(i < 16 ? low[i] : high[i - 16]);
  return result;
}

INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int i = 0; i < 64; ++i) {
    const int shift = i % 4 * 8;
    sum[i / 4] += static_cast<uint8_t>(a[i / 4] >> shift) * static_cast<int8_t>(b[i / 4] >> shift);
  }
  return sum;
}
// Each 16 bytes have a table of their own.
INTRINSIC __m512i _mm512_shuffle_epi8(__m512i tables, __m512i indices) {
  typedef uint8_t Bytes __attribute__((vector_size(64)));
  const auto from = (Bytes)tables, picks = (Bytes)indices;
  Bytes result;
  for (int i = 0; i < 64; ++i) result[i] = picks[i] & 0x80 ? 0 : from[(i & 48) + (picks[i] & 15)];
  return (__m512i)result;
}
INTRINSIC __m512i emulated_unpack(__m512i a, __m512i b, int first) {
  typedef uint8_t Bytes __attribute__((vector_size(64)));
  Bytes result;
  for (int i = 0; i < 64; ++i) result[i] = ((Bytes)(i % 2 ? b : a))[(i & 48) + first + i % 16 / 2];
  return (__m512i)result;
}
inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { return emulated_unpack(a, b, 0); }
inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { return emulated_unpack(a, b, 8); }

#include "tile_registers.h"
