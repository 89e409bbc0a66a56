// Vector types of SIMD_LANES lanes. They take the ordinary operators, `?:` included.
// An instruction set's header defines SIMD_LANES, then includes this one.
#pragma once

#include "common/dtype.h"

#define SIMD_INLINE [[gnu::always_inline]] inline
// For loops over register tiles, whose arrays stay in registers only when fully unrolled.
#define SIMD_UNROLL _Pragma("GCC unroll 16")

namespace backend_plugin::ISA {

constexpr int kLanes = SIMD_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));  // also the result of a comparison
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

// This is 1.5 * 2^23, where adjacent floats differ by exactly 1. Adding it to a small float leaves
// the nearest whole number, with ties to even, in the low bits.
constexpr float kRoundingBias = 0x1.8p23f;

template <typename V>
SIMD_INLINE V load_bits(const void* source) {
  V value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <typename V>
SIMD_INLINE void store_bits(void* target, V value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Subtracting zero changes no value, not even -0, so it compiles to a bare broadcast.
SIMD_INLINE Vec splat(float value) { return value - Vec{}; }

}  // namespace backend_plugin::ISA
