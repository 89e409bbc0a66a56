// AVX-512 with bfloat16 dot products.
#pragma once

#include "simd/avx512.h"

#define SIMD_HAS_BF16_DOT

namespace backend_plugin::ISA {

// Each lane of `a` and `b` holds two bfloat16 values. Adds both products to that lane of `sum`.
SIMD_INLINE Vec dot_pairs(Words a, Words b, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

SIMD_INLINE Halves to_bfloat16(Vec x) { return (Halves)_mm512_cvtneps_pbh(x); }

// Rounds two vectors to bfloat16, keeping their order in memory.
SIMD_INLINE Words to_pairs(Vec first, Vec second) {
  return (Words)_mm512_cvtne2ps_pbh(second, first);
}

}  // namespace backend_plugin::ISA
