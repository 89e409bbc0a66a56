// Chooses one row's token: temperature, min-p, top-k, top-p and the draw.
//
// Min-p and top-k become a floor under the logits before anything is exponentiated. The draw
// inverts the cumulative distribution in the order of the token ids, as the reference does, so the
// same random number gives the same token.
#pragma once

#include "common/scratch.h"
#include "sampling/cutoff.h"
#include "sampling/problem.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// ln(2^-150). A smaller probability rounds to zero in float32.
constexpr double kLeastLogWeight = -103.972;

// A token's weight is its probability over that of the likeliest token, or 0 if it is cut off.
struct TokenWeights {
  float top;    // the highest logit, made finite
  float scale;  // log2(e) / temperature
  float least_logit;
  float least_weight = 0;  // top-p's cutoff

  SIMD_INLINE Vec before_top_p(Vec logits) const {
    const Vec exponent = (logits - top) * scale;
    // An infinite logit counts as the largest finite one.
    const Vec weights = exp2(exponent < 0.0f ? exponent : Vec{});
    return logits >= least_logit ? weights : Vec{};
  }

  SIMD_INLINE Vec cut(Vec weights) const { return weights >= least_weight ? weights : Vec{}; }
  SIMD_INLINE Vec of(Vec logits) const { return cut(before_top_p(logits)); }
};

// Applies the temperature, min-p and top-k.
inline TokenWeights weights_for(const SurveyedRow& row, const Draw& draw) {
  const float top = lesser(row.best, __FLT_MAX__);
  const double temperature = lesser(draw.temperature, __FLT_MAX__);
  const double log_weight = greater(kLeastLogWeight, __builtin_log(draw.min_p));
  const double exact = greater<double>(top + temperature * log_weight, -__FLT_MAX__);
  float floor = static_cast<float>(exact);
  if (floor < exact) floor = float_at(ordinal_of(floor) + 1);
  if (draw.top_k >= 1 && draw.top_k < row.vocab) {
    floor = kth_highest(row, static_cast<int>(draw.top_k), floor);
  }
  return {top, static_cast<float>(lesser<double>(kLog2E / temperature, __FLT_MAX__)), floor};
}

// Sets each block's entry in `sums` to the sum of weigh(token, values) over its vectors, or to 0 if
// the block lies below `floor`. Returns the total.
template <typename Weigh>
SIMD_INLINE double sum_blocks(float* sums, const BlockedRow& row, float floor, const Weigh& weigh) {
  __builtin_memset(sums, 0, row.blocks * sizeof(float));
  double total = 0;
  row.for_each_block(floor, [&](int index, const float* block) {
    Vec sum{};
    SIMD_UNROLL for (int at = 0; at < kLogitBlock; at += kLanes) {
      sum += weigh(index * kLogitBlock + at, load(block + at));
    }
    total += sums[index] = sum_lanes(sum);
  });
  return total;
}

// Applies top-p to `weights`, and sums what is left as sum_blocks does. `scratch` has room for
// floats_for_peaks(vocab) floats and the row's blocks.
SIMD_INLINE double sum_nucleus(float* sums, TokenWeights& weights, const SurveyedRow& row,
                               float top_p, float* scratch) {
  const int blocks = row.logits.blocks;
  float *peaks = scratch, *stored = scratch + floats_for_peaks(row.vocab);
  const double total = sum_blocks(sums, row.logits, weights.least_logit, [=](int token, Vec x) {
    const Vec weight = weights.before_top_p(x);
    store(stored + token, weight);
    return weight;
  });
  // A block that was skipped gets a peak of 0, so its weights, which were not stored, are not read.
  // The margin is there because the polynomial in exp2 need not be monotonic in its last bits.
  for (int at = 0; at < blocks; at += kLanes) {
    store(peaks + at, weights.before_top_p(load(row.logits.peaks + at)) * 1.0001f);
  }
  const BlockedRow all{stored, blocks, stored + (blocks - 1) * kLogitBlock, peaks};
  // Even a whole vocabulary of weights below this would fit in the part that top-p drops.
  const auto lowest = static_cast<float>((1.0 - top_p) * total / row.vocab);
  weights.least_weight = find_cutoff<true>(all, lowest, 1.0f, total * top_p, total);
  return sum_blocks(sums, all, weights.least_weight, [=](int, Vec x) { return weights.cut(x); });
}

// The first token at which the cumulative weight exceeds `target`. If rounding leaves the sum short
// of that, the last token with any weight stands in.
inline int token_at(double target, const float* sums, const BlockedRow& logits,
                    const TokenWeights& weights) {
  const auto find = [&target](const float* terms, int count) {
    int found = 0;
    double left = target;
    for (int index = 0; index < count && left >= 0; ++index) {
      if (terms[index] > 0) found = index, target = left, left -= terms[index];
    }
    return found;
  };
  const int index = find(sums, logits.blocks);
  float own[kLogitBlock];
  for (int at = 0; at < kLogitBlock; at += kLanes) {
    store(own + at, weights.of(load(logits.block(index) + at)));
  }
  return index * kLogitBlock + find(own, kLogitBlock);
}

inline int first_best_token(const SurveyedRow& row) {
  int token = 0;
  while (row.logits.peaks[token / kLogitBlock] != row.best) token += kLogitBlock;
  while (row.logits.values[token] != row.best) ++token;
  return token;
}

[[gnu::flatten]] inline Choice choose_token(float* logits, int vocab, const Draw& draw,
                                            bool keep_processed) {
  const int per_block = floats_for_peaks(vocab);
  const bool has_top_p = draw.temperature > 0 && draw.top_p < 1;
  const int floats = kLogitBlock + 3 * per_block + (has_top_p ? round_up(vocab, kLogitBlock) : 0);
  auto* scratch = static_cast<float*>(thread_scratch(Scratch::kKernel, floats * sizeof(float)));
  const SurveyedRow row = survey_row(logits, vocab, scratch);
  if (row.first_nan >= 0) return {row.first_nan, logits[row.first_nan]};
  if (draw.temperature == 0 || row.best == kNoLogit) return {first_best_token(row), row.best};

  TokenWeights weights = weights_for(row, draw);
  float* sums = scratch + kLogitBlock + per_block;
  const double total = has_top_p ? sum_nucleus(sums, weights, row, draw.top_p, sums + per_block)
                                 : sum_blocks(sums, row.logits, weights.least_logit,
                                              [=](int, Vec x) { return weights.before_top_p(x); });
  const int token = token_at(draw.uniform * total, sums, row.logits, weights);
  if (keep_processed) {
    for_each_vector(vocab, [=](int64_t at, int count) {
      const Vec x = load(logits + at, count);
      store(logits + at, weights.of(x) > 0.0f ? x / draw.temperature : splat(kNoLogit), count);
    });
  }
  return {token, row.best};
}

}  // namespace backend_plugin::ISA
