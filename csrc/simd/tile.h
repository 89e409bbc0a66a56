// The register tile of the floating-point micro-kernels, in GEMMs and in attention. It holds the
// sums of a few rows times a few vectors of columns.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

// Describes how to multiply rows by a matrix that is stored as T. One k-step consumes kPack
// elements of a row, held as RowElement, and one Column, which has kPack adjacent elements in each
// lane. It takes kParts instructions per sum, each on one `part` of the column.
template <typename T>
struct Dot {
  static constexpr int kPack = 1, kParts = 1;
  using RowElement = float;
  using Column = Vec;

  SIMD_INLINE static Column load_column(const T* source) { return load(source); }
  SIMD_INLINE static Vec part(Column column, int) { return column; }
  SIMD_INLINE static Vec add(const float* row, Vec part, Vec sum) {
    return fma(splat(*row), part, sum);
  }
};

// bfloat16 is stored in pairs for every instruction set, so that all of them read one layout.
template <>
struct Dot<BFloat16> {
  static constexpr int kPack = 2;
  using Column = Words;

  SIMD_INLINE static Column load_column(const BFloat16* source) { return load_bits<Words>(source); }
  SIMD_INLINE static Column first_of_pair(Column column) { return column & 0xffff; }

#ifdef SIMD_HAS_BF16_DOT
  static constexpr int kParts = 1;
  using RowElement = BFloat16;
  SIMD_INLINE static Words part(Column column, int) { return column; }
  SIMD_INLINE static Vec add(const BFloat16* row, Words part, Vec sum) {
    return dot_pairs(Words{} + load_bits<uint32_t>(row), part, sum);
  }
#else
  static constexpr int kParts = 2;
  using RowElement = float;
  SIMD_INLINE static Vec part(Column column, int index) {
    return (Vec)(index == 0 ? column << 16 : column & 0xffff0000);
  }
  SIMD_INLINE static Vec add(const float* row, Vec part, Vec sum) {
    return fma(splat(*row), part, sum);
  }
#endif
};

// Copies a row into the form that a Dot multiplies.
template <typename RowElement, typename T>
SIMD_INLINE void stage_row(RowElement* target, const T* source, int64_t size) {
  if constexpr (sizeof *target == sizeof *source) {
    __builtin_memcpy(target, source, size * sizeof(T));
  } else {
    for_each_vector(
        size, [&](int64_t at, int count) { store(target + at, load(source + at, count), count); });
  }
}

// Each sum adds its terms in the order of K, so the tile's shape never changes a result.
template <typename T, int kRows, int kVectors>
struct Tile {
  Vec sums[kRows][kVectors];

  SIMD_INLINE Tile() {
    for_each([&](int row, int vector) { sums[row][vector] = Vec{}; });
  }

  // Runs one k-step. column(v) must return the Column for vector v.
  template <typename Columns>
  SIMD_INLINE void step(const typename Dot<T>::RowElement* rows, int64_t row_stride,
                        const Columns& column) {
    // A wide tile leaves too few registers to hold all of its columns, so they take turns.
    constexpr int kAtOnce = lesser(kVectors, kTileVectors);
    SIMD_UNROLL for (int part = 0; part < Dot<T>::kParts; ++part) {
      SIMD_UNROLL for (int first = 0; first < kVectors; first += kAtOnce) {
        decltype(Dot<T>::part(column(0), 0)) parts[kAtOnce];
        SIMD_UNROLL for (int vector = 0; vector < kAtOnce; ++vector) {
          parts[vector] = Dot<T>::part(column(first + vector), part);
        }
        Tile<T, kRows, kAtOnce>::for_each([&](int row, int vector) {
          Vec& sum = sums[row][first + vector];
          sum = Dot<T>::add(rows + row * row_stride + part, parts[vector], sum);
        });
        // The barrier makes the compiler load an operand again, which is cheaper than holding it in
        // a register.
        if constexpr (Dot<T>::kParts > 1 || kVectors > kAtOnce) asm volatile("" ::: "memory");
      }
    }
  }

  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    SIMD_UNROLL for (int row = 0; row < kRows; ++row) {
      SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
    }
  }
};

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>), turning a count from 1 to kMax into a template argument.
template <int kMax, typename Body>
SIMD_INLINE void with_constant(int count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(Constant<kMax>{});
}

}  // namespace backend_plugin::ISA
