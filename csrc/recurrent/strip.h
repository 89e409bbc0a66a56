// A strip is a few adjacent columns of a head's state, whose sums stay in registers. Columns are
// independent, and each adds its rows in order, so any way of cutting a state into strips gives the
// same bits.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

// A strip usually has 32 columns at most, so that 128 rows of it take 16 KiB of the L1 cache. The
// gated delta rule keeps two sums for each column where Mamba2 keeps one, so with AVX2's 16
// registers it has room for only two vectors.
template <bool kDelta>
constexpr int kStripVectors = kLanes == 16 || (kLanes == 8 && kDelta) ? 2 : 4;

// One row of a strip.
template <int kVectors>
struct StripRow {
  static constexpr int kColumns = kVectors * kLanes;

  Vec vectors[kVectors];

  template <typename Body>
  SIMD_INLINE static void for_each(const Body& body) {
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) body(vector);
  }

  // These two touch only the first `count` columns. The others read as zero.
  template <typename T>
  SIMD_INLINE static StripRow read(const T* source, int count = kColumns) {
    T padded[kColumns];
    if (count < kColumns) {
      __builtin_memset(padded, 0, sizeof padded);
      source = static_cast<T*>(__builtin_memcpy(padded, source, count * sizeof(T)));
    }
    StripRow row;
    for_each([&](int vector) { row.vectors[vector] = load(source + vector * kLanes); });
    return row;
  }
  template <typename T>
  SIMD_INLINE void write(T* target, int count = kColumns) const {
    T padded[kColumns];
    T* whole = count < kColumns ? padded : target;
    for_each([&](int vector) { store(whole + vector * kLanes, vectors[vector]); });
    if (count < kColumns) __builtin_memcpy(target, padded, count * sizeof(T));
  }
};

// How much of a row a token keeps: one number for all rows, or one for each.
SIMD_INLINE float kept_of_row(float kept, int64_t) { return kept; }
SIMD_INLINE float kept_of_row(const float* kept, int64_t row) { return kept[row]; }

template <typename Row>
struct StateStrip {
  const float* source;
  float* target;  // may be the source
  int64_t stride;
  int rows;

  // Adds key . source to `sum`. It uses the same operations in the same order as advance() does for
  // `recalled`, so that both give the same bits.
  SIMD_INLINE void recall(const float* key, Row& sum) const {
    for (int row = 0; row < rows; ++row) {
      Row::for_each([&](int vector) {
        const Vec cell = load(source + row * stride + vector * kLanes);
        sum.vectors[vector] = fma(splat(key[row]), cell, sum.vectors[vector]);
      });
    }
  }

  // Sets target = source * kept + outer(key, update), and adds query . target to `out`. With
  // kRecall it also adds next_key . target to `recalled`, which saves the next token a pass over
  // the state.
  template <bool kRecall = false, typename Kept>
  SIMD_INLINE void advance(Kept kept, const float* key, const Row& update, const float* query,
                           Row& out, const float* next_key = nullptr,
                           Row* recalled = nullptr) const {
    int64_t row = 0;
    do {
      const Vec own_key = splat(key[row]), own_query = splat(query[row]);
      const float own_kept = kept_of_row(kept, row);
      const Vec following = kRecall ? splat(next_key[row]) : Vec{};
      Row::for_each([&](int vector) {
        const int64_t at = row * stride + vector * kLanes;
        const Vec cell = fma(own_key, update.vectors[vector], load(source + at) * own_kept);
        store(target + at, cell);
        out.vectors[vector] = fma(own_query, cell, out.vectors[vector]);
        if constexpr (kRecall) {
          recalled->vectors[vector] = fma(following, cell, recalled->vectors[vector]);
        }
      });
    } while (++row < rows);
  }
};

}  // namespace backend_plugin::ISA
