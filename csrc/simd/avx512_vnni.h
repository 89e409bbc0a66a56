// AVX-512 with 8-bit dot products. portable.h documents each function.
#pragma once

#include "simd/avx512.h"

namespace backend_plugin::ISA {

// vpdpbusd needs no temporaries, and reads the weights as unsigned.
constexpr int kQuadSums = 24;
constexpr bool kSignedQuads = false;

SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
#ifdef __AVX512VNNI__
  // With the intrinsic, GCC keeps every sum on the stack.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#else  // The tests compile this with an emulated <immintrin.h>.
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#endif
}

}  // namespace backend_plugin::ISA
