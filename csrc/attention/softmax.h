// The online softmax, which turns one row's scores for one tile into weights. Scores are multiplied
// by log2(e), so that the cheaper exp2 can replace exp.
#pragma once

#include "attention/panels.h"
#include "attention/state.h"
#include "simd/tile.h"

namespace backend_plugin::ISA {

constexpr int kScoreVectors = kTileTokens / kLanes;

// Flash attention subtracts the running maximum from the scores. Here a tile's exponent depends on
// its own scores alone, so that any thread gets the same bits for it. While the highest lies
// between these bounds, the exponent is 0: a float has the range for such weights. Most tiles then
// need neither a horizontal maximum nor a rescaling.
constexpr float kLeastPlainScore = -32.0f, kMostPlainScore = 64.0f;

struct RowInTile {
  Span visible;  // within the tile
  int distance;  // from the row's position to the tile's start
  float slope;   // ALiBi, in base 2
};

// Returns the sum of the weights as stored, so that their rounding cancels in the division.
SIMD_INLINE Vec store_weights(float* target, const Vec (&weights)[kScoreVectors]) {
  Vec total{};
  SIMD_UNROLL for (int vector = 0; vector < kScoreVectors; ++vector) {
    store(target + vector * kLanes, weights[vector]);
    total += weights[vector];
  }
  return total;
}

#ifdef SIMD_HAS_BF16_DOT
SIMD_INLINE Vec store_weights(BFloat16* target, const Vec (&weights)[kScoreVectors]) {
  constexpr uint32_t kPairOfOnes = 0x3f803f80;
  Vec total{};
  SIMD_UNROLL for (int vector = 0; vector < kScoreVectors; vector += 2) {
    const Words pairs = to_pairs(weights[vector], weights[vector + 1]);
    store_bits(target + vector * kLanes, pairs);
    total = dot_pairs(pairs, Words{} + kPairOfOnes, total);
  }
  return total;
}
#endif

// kPlain selects a fast path, with the same results, for a tile that is wholly visible and has no
// soft cap and no ALiBi.
template <typename T, bool kPlain>
SIMD_INLINE Rescaling weigh_row(typename Dot<T>::RowElement* weights, const float* raw_scores,
                                const AttentionProblem& problem, const RowInTile& row,
                                const RowState& state) {
  const auto hide = [&](int vector, Vec visible_value, float hidden_value) {
    if constexpr (kPlain) return visible_value;
    const Ints tokens = lane_numbers() + vector * kLanes;
    return tokens >= row.visible.begin && tokens < row.visible.end ? visible_value
                                                                   : splat(hidden_value);
  };
  Vec scores[kScoreVectors];
  Vec highest;
  SIMD_UNROLL for (int vector = 0; vector < kScoreVectors; ++vector) {
    Vec score = load(raw_scores + vector * kLanes);
    if (!kPlain && problem.soft_cap > 0) {
      score = tanh(score * (problem.scale / problem.soft_cap)) * (problem.soft_cap * kLog2E);
    } else {
      score *= problem.scale * kLog2E;
    }
    if (!kPlain && problem.alibi_slopes != nullptr) {
      const Ints distances = lane_numbers() + (row.distance + vector * kLanes);
      score = fma(__builtin_convertvector(distances, Vec), splat(row.slope), score);
    }
    scores[vector] = hide(vector, score, -__builtin_inff());
    highest = vector == 0 ? scores[0] : max(highest, scores[vector]);
  }
  float exponent = 0;
  if (any_greater(highest, splat(kMostPlainScore)) ||
      !any_greater(highest, splat(kLeastPlainScore))) {
    exponent = greater(kEmptyExponent, __builtin_ceilf(max_lanes(highest)));
    SIMD_UNROLL for (Vec& score : scores) score -= exponent;
  }
  // The coarse exp2 errs by 1e-4, which is far below the 4e-3 of rounding to bfloat16.
  constexpr bool kCoarse = Dot<T>::kPack == 2;
  SIMD_UNROLL for (int vector = 0; vector < kScoreVectors; ++vector) {
    scores[vector] = hide(vector, exp2<kCoarse>(scores[vector]), 0.0f);
  }
  return state.add_weight(store_weights(weights, scores), exponent);
}

}  // namespace backend_plugin::ISA
