// Decodes 8-bit floats (E4M3) with the instruction that converts float16.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

// Turns the upper byte of each signed 16-bit lane into the float16 of its value divided by 256.
// E4M3 has one exponent bit fewer than float16, so all but the sign move down by one. That is exact
// for subnormals too. E4M3's NaN would decode as a number, so no weight may hold one.
template <typename SignedLanes>
SIMD_INLINE SignedLanes as_float16(SignedLanes x) {
  return x >> 1 & static_cast<int16_t>(0xbf80);
}

SIMD_INLINE Vec from_high_float8(Halves x) {
  typedef int16_t SignedHalves __attribute__((vector_size(sizeof(Halves))));
  return from_float16((Halves)as_float16((SignedHalves)x));
}

}  // namespace backend_plugin::ISA
