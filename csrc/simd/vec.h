// Loads, stores and reductions for every element type, on top of the instruction set's header.
#pragma once

#include ISA_HEADER
#include "common/scratch.h"

namespace backend_plugin::ISA {

template <typename T>
SIMD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
SIMD_INLINE constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

SIMD_INLINE constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
SIMD_INLINE constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

// GCC sees no effect in a prefetch, and deletes calls to a function or lambda that does nothing
// else. The empty assembly gives it one.
template <int kLocality>
SIMD_INLINE void fetch_line(const void* address) {
  __builtin_prefetch(address, 0, kLocality);
  asm volatile("" ::);
}
SIMD_INLINE void fetch_into_l1(const void* address) { fetch_line<3>(address); }
SIMD_INLINE void fetch_into_l2(const void* address) { fetch_line<2>(address); }

// Prefetches `count` elements into the L1 cache.
template <typename T>
SIMD_INLINE void fetch_elements(const T* elements, int count) {
  for (int at = 0; at < count; at += kCacheLineBytes / sizeof(T)) fetch_into_l1(elements + at);
}

SIMD_INLINE Vec load(const float* source) { return load_bits<Vec>(source); }
SIMD_INLINE Vec load(const Float16* source) { return from_float16(load_bits<Halves>(source)); }
SIMD_INLINE Vec load(const BFloat16* source) {
  return (Vec)(widen(load_bits<Halves>(source)) << 16);
}
SIMD_INLINE Vec load(const int8_t* source) {
  return __builtin_convertvector(widen_bytes(load_bits<Bytes>(source)), Vec);
}

SIMD_INLINE void store(float* target, Vec value) { store_bits(target, value); }
SIMD_INLINE void store(Float16* target, Vec value) { store_bits(target, to_float16(value)); }

SIMD_INLINE Halves to_bfloat16_like_torch(Vec value) {
  const Words bits = (Words)value;
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return narrow(value == value ? nearest_even : Words{} + 0x7fc0);
}

// The CPU's own conversion, where there is one, differs only in making subnormals zero.
SIMD_INLINE void store(BFloat16* target, Vec value) {
#ifdef SIMD_HAS_BF16_DOT
  store_bits(target, to_bfloat16(value));
#else
  store_bits(target, to_bfloat16_like_torch(value));
#endif
}

// These two touch only the first `count` elements. Missing lanes load as zero.
template <typename T>
SIMD_INLINE Vec load(const T* source, int count) {
  if (count == kLanes) return load(source);
  T padded[kLanes] = {};
  __builtin_memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <typename T>
SIMD_INLINE void store(T* target, Vec value, int count) {
  if (count == kLanes) return store(target, value);
  T padded[kLanes];
  store(padded, value);
  __builtin_memcpy(target, padded, count * sizeof(T));
}

// For an op that stands in for one of torch's, and so must keep subnormals.
template <typename T>
SIMD_INLINE void store_like_torch(T* target, Vec value, int count = kLanes) {
  store(target, value, count);
}

SIMD_INLINE void store_like_torch(BFloat16* target, Vec value, int count = kLanes) {
  const Halves halves = to_bfloat16_like_torch(value);
  if (count == kLanes) return store_bits(target, halves);
  __builtin_memcpy(target, &halves, count * sizeof *target);
}

// Calls body(offset, count) for each vector of a row. Only the last can have count < kLanes.
template <typename Body>
SIMD_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, static_cast<int>(size - offset));
}

SIMD_INLINE Ints lane_numbers() {
  Ints numbers{};
  SIMD_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Repeats a table of 16 bytes across a vector, which is the form that look_up takes.
SIMD_INLINE Words byte_table(const void* entries) {
  Words table{};
  SIMD_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    table[lane] = load_bits<uint32_t>(static_cast<const char*>(entries) + lane % 4 * 4);
  }
  return table;
}

// Folds the lanes as a tree, always in the same order.
template <typename Combine>
SIMD_INLINE float reduce_lanes(Vec x, const Combine& combine) {
  SIMD_UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vec partner{};
    SIMD_UNROLL for (int lane = 0; lane < kLanes; ++lane) partner[lane] = x[lane ^ distance];
    x = combine(x, partner);
  }
  return x[0];
}

SIMD_INLINE float sum_lanes(Vec x) {
  return reduce_lanes(x, [](Vec a, Vec b) { return a + b; });
}

SIMD_INLINE float max_lanes(Vec x) {
  return reduce_lanes(x, [](Vec a, Vec b) { return max(a, b); });
}

}  // namespace backend_plugin::ISA
