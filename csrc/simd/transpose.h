// Transposes a square of vectors in registers.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

// Lane i of the result is lane picks[i] of `a` followed by `b`.
SIMD_INLINE Words shuffle(Words a, Words b, Ints picks) {
#ifdef __clang__
  Words result{};
  SIMD_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    result[lane] = (picks[lane] < kLanes ? a : b)[picks[lane] % kLanes];
  }
  return result;
#else
  return __builtin_shuffle(a, b, picks);
#endif
}

// The square's elements are runs of kUnit lanes. Each stage swaps the off-diagonal blocks of a
// size.
template <int kUnit, int kDistance = 1>
SIMD_INLINE void transpose(Words (&rows)[kLanes / kUnit]) {
  if constexpr (kDistance < kLanes / kUnit) {
    constexpr int kBlock = kDistance * kUnit;
    const Ints lanes = lane_numbers();
    const Ints upper = lanes + (lanes & kBlock) * (kLanes / kBlock - 1);
    SIMD_UNROLL for (int row = 0; row < kLanes / kUnit; ++row) {
      if (row & kDistance) continue;
      const Words a = rows[row], b = rows[row + kDistance];
      rows[row] = shuffle(a, b, upper);
      rows[row + kDistance] = shuffle(a, b, upper + kBlock);
    }
    transpose<kUnit, 2 * kDistance>(rows);
  }
}

}  // namespace backend_plugin::ISA
