// AVX2 with 8-bit dot products, as on Intel's CPUs without AVX-512. portable.h documents each
// function.
#pragma once

#include "simd/avx2_base.h"

namespace backend_plugin::ISA {

constexpr int kQuadSums = 12;
constexpr bool kSignedQuads = false;

// Without the prefix, the assembler would choose the encoding that needs AVX-512.
SIMD_INLINE Ints dot_quads(Words weights, Words inputs, Ints sum) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
  return sum;
}

}  // namespace backend_plugin::ISA
