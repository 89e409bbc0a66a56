// Finds where top-k and top-p cut a row, without sorting it.
//
// Both want the highest cutoff for which the values at or above it add up to enough. For top-k each
// value counts as 1, and for top-p the values are weights that count as themselves. A pass over the
// row takes that sum for three pivots, which leaves a quarter of the interval that holds the
// cutoff. Once few values lie inside the interval, the search goes on in a copy of those alone.
#pragma once

#include "sampling/blocks.h"

namespace backend_plugin::ISA {

constexpr int kPivots = 3;
// Copying this many values out of a large row costs about as much as one more pass over it.
constexpr int kFewValues = 1024;
// The number of values in an interval is only estimated, so the copy has room to spare.
constexpr int kCopiedValues = 2 * kFewValues;

// Numbers the floats in ascending order, with no gaps. Bisecting these numbers ends within 16
// passes, whatever the values are.
SIMD_INLINE int64_t ordinal_of(float value) {
  const int32_t bits = load_bits<int32_t>(&value);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

SIMD_INLINE float float_at(int64_t ordinal) {
  const auto bits = static_cast<uint32_t>(ordinal < 0 ? 0x80000000 - ordinal : ordinal);
  return load_bits<float>(&bits);
}

// Kahan summation. A plain sum that holds the likeliest token would round a long tail away.
struct CompensatedSum {
  Vec sum{}, excess{};

  SIMD_INLINE void add(Vec term) {
    const Vec corrected = term - excess, next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }
};

// Sums the values at or above each pivot. The pivots ascend.
template <bool kWeights>
SIMD_INLINE void sum_from_pivots(float (&sums)[kPivots], const BlockedRow& row,
                                 const float (&pivots)[kPivots]) {
  CompensatedSum totals[kPivots];
  row.for_each_block(pivots[0], [&](int, const float* block) {
    Vec parts[kPivots] = {};
    SIMD_UNROLL for (int at = 0; at < kLogitBlock; at += kLanes) {
      const Vec x = load(block + at), term = kWeights ? x : splat(1.0f);
      SIMD_UNROLL for (int i = 0; i < kPivots; ++i) {
        // With 16 lanes the first form is one masked addition. Elsewhere it would need a blend.
        if constexpr (kLanes == 16) {
          parts[i] = x >= pivots[i] ? parts[i] + term : parts[i];
        } else {
          parts[i] += x >= pivots[i] ? term : Vec{};
        }
      }
    }
    SIMD_UNROLL for (int i = 0; i < kPivots; ++i) totals[i].add(parts[i]);
  });
  SIMD_UNROLL for (int i = 0; i < kPivots; ++i) sums[i] = sum_lanes(totals[i].sum);
}

// In the next two functions `high` may be the NaN that follows infinity, which excludes nothing.

// Copies the values strictly between `low` and `high`, and returns their number. It gives up once
// that exceeds kCopiedValues, by when it may have written one more block.
inline int copy_between(float* copy, const BlockedRow& row, float low, float high) {
  int count = 0;
  row.for_each_block(low, [&](int, const float* block) {
    if (count > kCopiedValues) return;
    for (int at = 0; at < kLogitBlock; at += kLanes) {
      const Vec x = load(block + at), below = x >= high ? splat(low) : x;
      if (!any_greater(below, splat(low))) continue;
      float lanes[kLanes];
      store(lanes, below);
      SIMD_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        copy[count] = block[at + lane];
        count += lanes[lane] > low;
      }
    }
  });
  return count;
}

// Shrinks the interval [low, high) of ordinals to the values that lie in it.
inline void shrink_to_values(int64_t& low, int64_t& high, const BlockedRow& row) {
  const float from = float_at(low), to = float_at(high);
  const Vec none = splat(kNoLogit);
  Vec negated_least = none, most = none;
  row.for_each_block(from, [&](int, const float* block) {
    for (int at = 0; at < kLogitBlock; at += kLanes) {
      const Vec x = load(block + at);
      negated_least = max(negated_least, x >= from ? -x : none);
      most = max(most, x >= to ? none : x);
    }
  });
  high = ordinal_of(max_lanes(most)) + 1;
  low = greater(low, lesser(ordinal_of(-max_lanes(negated_least)), high - 1));
}

// Returns the highest cutoff, from `lowest` to `highest`, that keeps a sum of `needed`. If there is
// none, the result keeps what `lowest` keeps. No value exceeds `highest`. `sum_at_lowest` may be a
// guess, which affects only how soon the values are copied.
template <bool kWeights, bool kMayCopy = true>
float find_cutoff(const BlockedRow& row, float lowest, float highest, float needed,
                  float sum_at_lowest = 0) {
  int64_t low = ordinal_of(lowest), high = ordinal_of(highest) + 1;
  float sum_at_low = sum_at_lowest, sum_at_high = 0;
  while (high - low > 1) {
    const float inside = sum_at_low - sum_at_high;
    if constexpr (kMayCopy) {
      if (inside <= kFewValues * (kWeights ? float_at(low) : 1.0f)) {
        float copy[kCopiedValues + kLogitBlock];
        const int count = copy_between(copy, row, float_at(low), float_at(high));
        if (count == 0) break;
        if (count <= kCopiedValues) {
          return find_cutoff<kWeights, false>(pad_to_blocks(copy, count), float_at(low),
                                              float_at(high - 1), needed - sum_at_high);
        }
        sum_at_low = __builtin_inff();
      }
    }
    float pivots[kPivots], sums[kPivots];
    for (int i = 0; i < kPivots; ++i) {
      pivots[i] = float_at(low + greater<int64_t>(1, (high - low) * (i + 1) / (kPivots + 1)));
    }
    sum_from_pivots<kWeights>(sums, row, pivots);
    for (int i = 0; i < kPivots; ++i) {
      if (sums[i] < needed) {
        high = ordinal_of(pivots[i]), sum_at_high = sums[i];
        break;
      }
      low = ordinal_of(pivots[i]), sum_at_low = sums[i];
    }
    // No pivot parted the values, so they may all be equal. Logits that were rounded to bfloat16
    // tie in their thousands.
    if (kMayCopy && sum_at_low - sum_at_high == inside) shrink_to_values(low, high, row);
  }
  return float_at(low);
}

// The kth highest logit. If that is below `floor`, the result keeps what `floor` keeps.
inline float kth_highest(const SurveyedRow& row, int k, float floor) {
  if (k > row.logits.blocks) return find_cutoff<false>(row.logits, floor, row.best, k, row.vocab);
  // Each peak is a logit, so the kth highest peak is a lower bound, and usually a close one.
  const float bound = find_cutoff<false, false>(row.peaks, floor, row.best, k);
  return find_cutoff<false>(row.logits, bound, row.best, k, k);
}

}  // namespace backend_plugin::ISA
