// AVX2 with FMA and F16C. portable.h documents each function.
#pragma once

#include "simd/avx2_base.h"

namespace backend_plugin::ISA {

// dot_quads needs temporaries and a constant here, so only half of the registers hold sums.
constexpr int kQuadSums = 8;
constexpr bool kSignedQuads = true;

// vpmaddubsw takes one operand unsigned, and its 16-bit sums of two products can saturate if that
// operand exceeds 128. So it gets the weights' magnitudes, and their signs move to the inputs.
SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                             _mm256_sign_epi8((__m256i)inputs, (__m256i)weights));
  sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  // Without the empty asm, GCC reorders the additions and spills their terms.
  asm("" : "+x"(sum));
  return sum;
}

// Narrow weights need neither that nor a widening after every k-step, which halves the work.
#define SIMD_HAS_NARROW_DOT
template <int kSteps, typename Inputs>
SIMD_INLINE Ints dot_narrow_quads(const Words (&weights)[kSteps], const Inputs& inputs, Ints sum) {
  __m256i pairs = _mm256_maddubs_epi16((__m256i)weights[0], (__m256i)inputs(0));
  SIMD_UNROLL for (int step = 1; step < kSteps; ++step) {
    pairs = _mm256_add_epi16(pairs,
                             _mm256_maddubs_epi16((__m256i)weights[step], (__m256i)inputs(step)));
    asm("" : "+x"(pairs));
  }
  sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sum));
  return sum;
}

}  // namespace backend_plugin::ISA
