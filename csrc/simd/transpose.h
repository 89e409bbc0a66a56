// Transposes or reduces a square of vectors in registers.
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

// Transposes a square whose elements are runs of kRun lanes. Each stage of the recursion swaps the
// off-diagonal blocks of one size, starting with single elements.
template <int kRun, int kDistance = 1>
SIMD_INLINE void transpose(Words (&rows)[kLanes / kRun]) {
  if constexpr (kDistance < kLanes / kRun) {
    constexpr int kBlock = kDistance * kRun;
    const Ints lanes = lane_numbers();
    const Ints upper = lanes + (lanes & kBlock) * (kLanes / kBlock - 1);
    SIMD_UNROLL for (int row = 0; row < kLanes / kRun; ++row) {
      if (row & kDistance) continue;
      const Words a = rows[row], b = rows[row + kDistance];
      rows[row] = shuffle(a, b, upper);
      rows[row + kDistance] = shuffle(a, b, upper + kBlock);
    }
    transpose<kRun, 2 * kDistance>(rows);
  }
}

// Lane i of the result combines all the lanes of rows[i]. It overwrites `rows`.
template <int kRows = kLanes, typename Combine>
SIMD_INLINE Words reduce_each(Words (&rows)[kLanes], const Combine& combine) {
  if constexpr (kRows == 1) {
    return rows[0];
  } else {
    const Ints evens = lane_numbers() * 2;
    SIMD_UNROLL for (int row = 0; row < kRows / 2; ++row) {
      const Words a = rows[2 * row], b = rows[2 * row + 1];
      rows[row] = combine(shuffle(a, b, evens), shuffle(a, b, evens + 1));
    }
    return reduce_each<kRows / 2>(rows, combine);
  }
}

}  // namespace backend_plugin::ISA
