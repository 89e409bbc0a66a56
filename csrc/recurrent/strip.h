// A strip is a few columns of a head's state. Columns never mix, so a strip can stay in the L1
// cache for many tokens.
#pragma once

#include "common/scratch.h"
#include "simd/vec.h"

namespace backend_plugin::ISA {

// kDelta selects the gated delta rule, which needs twice the sums of Mamba2 for each column.
template <bool kDelta>
struct StateStrip {
  static constexpr int kVectors = kLanes == 16 || (kLanes == 8 && kDelta) ? 2 : 4;
  static constexpr int kColumns = kVectors * kLanes;

  struct Row {
    Vec vectors[kVectors];
  };

  float* data;  // [rows][kColumns]
  int rows;

  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) body(vector);
  }

  // These two touch only the first `count` columns. The others load as zero.
  template <typename T>
  SIMD_INLINE static Row load_row(const T* source, int count) {
    T padded[kColumns];
    if (count < kColumns) {
      __builtin_memset(padded, 0, sizeof padded);
      source = static_cast<T*>(__builtin_memcpy(padded, source, count * sizeof(T)));
    }
    Row row;
    for_each([&](int vector) { row.vectors[vector] = load(source + vector * kLanes); });
    return row;
  }
  template <typename T>
  SIMD_INLINE static void store_row(T* target, const Row& row, int count) {
    T padded[kColumns];
    T* whole = count < kColumns ? padded : target;
    for_each([&](int vector) { store(whole + vector * kLanes, row.vectors[vector]); });
    if (count < kColumns) __builtin_memcpy(target, padded, count * sizeof(T));
  }

  // A null `state` reads as zeros.
  SIMD_INLINE void read(const float* state, int64_t stride, int count) const {
    for (int row = 0; row < rows; ++row) {
      store_row(data + row * kColumns, state ? load_row(state + row * stride, count) : Row{},
                kColumns);
    }
  }
  SIMD_INLINE void write(float* state, int64_t stride, int count) const {
    for (int row = 0; row < rows; ++row) {
      store_row(state + row * stride, load_row(data + row * kColumns, kColumns), count);
    }
  }

  // key . strip, with the very operations by which advance() finds `recalled`.
  SIMD_INLINE Row recall(const float* key) const {
    Row sum{};
    for (int row = 0; row < rows; ++row) {
      for_each([&](int vector) {
        const Vec cell = load(data + row * kColumns + vector * kLanes);
        sum.vectors[vector] = fma(splat(key[row]), cell, sum.vectors[vector]);
      });
    }
    return sum;
  }

  // strip = strip * kept + key x update. Returns query . strip, and for the delta rule sets
  // `recalled` to next_key . strip. Meanwhile it fetches as many bytes as it holds from `ahead`.
  template <bool kFetch>
  SIMD_INLINE Row advance(float kept, const float* key, const Row& update, const float* query,
                          const float* next_key, Row& recalled, const float* ahead) const {
    Row out{}, next{};
    int64_t row = 0;
    float* cells = data;
    do {
      if constexpr (kFetch) {
        SIMD_UNROLL for (int at = 0; at < kColumns; at += kCacheLineBytes / sizeof(float)) {
          __builtin_prefetch(ahead + row * kColumns + at, 0, 2);
        }
      }
      const Vec own_key = splat(key[row]), own_query = splat(query[row]);
      const Vec following = kDelta ? splat(next_key[row]) : Vec{};
      for_each([&](int vector) {
        float* at = cells + vector * kLanes;
        const Vec cell = fma(own_key, update.vectors[vector], load(at) * kept);
        store(at, cell);
        out.vectors[vector] = fma(own_query, cell, out.vectors[vector]);
        if constexpr (kDelta) next.vectors[vector] = fma(following, cell, next.vectors[vector]);
      });
      cells += kColumns;
    } while (++row < rows);
    recalled = next;
    return out;
  }
};

}  // namespace backend_plugin::ISA
