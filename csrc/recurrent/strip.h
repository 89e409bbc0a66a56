// A strip is a few columns of a head's state. Columns never mix, and each adds its rows in order,
// so any way of cutting a state into strips gives the same bits.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

// kDelta selects the gated delta rule, which needs twice the sums of Mamba2 for each column.
template <bool kDelta>
struct StripRow {
  static constexpr int kVectors = kLanes == 16 || (kLanes == 8 && kDelta) ? 2 : 4;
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

template <bool kDelta>
struct StateStrip {
  using Row = StripRow<kDelta>;

  const float* source;
  float* target;  // may be the source
  int64_t stride;
  int rows;

  // sum += key . source, with the very operations by which advance() finds `recalled`.
  SIMD_INLINE void recall(const float* key, Row& sum) const {
    for (int row = 0; row < rows; ++row) {
      Row::for_each([&](int vector) {
        const Vec cell = load(source + row * stride + vector * kLanes);
        sum.vectors[vector] = fma(splat(key[row]), cell, sum.vectors[vector]);
      });
    }
  }

  // target = source * kept + key x update, and out += query . target.
  // With kRecall, also *recalled += next_key . target.
  template <bool kRecall = false>
  SIMD_INLINE void advance(float kept, const float* key, const Row& update, const float* query,
                           Row& out, const float* next_key = nullptr,
                           Row* recalled = nullptr) const {
    int64_t row = 0;
    do {
      const Vec own_key = splat(key[row]), own_query = splat(query[row]);
      const Vec following = kRecall ? splat(next_key[row]) : Vec{};
      Row::for_each([&](int vector) {
        const int64_t at = row * stride + vector * kLanes;
        const Vec cell = fma(own_key, update.vectors[vector], load(source + at) * kept);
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
