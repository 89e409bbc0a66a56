// Scores a token's experts, and finds the best.
#pragma once

#include "simd/math.h"

namespace backend_plugin::ISA {

// Replaces a row of logits with their softmax, or with the sigmoid of each.
[[gnu::flatten]] inline void score_experts(float* row, int64_t size, bool softmax) {
  if (!softmax) {
    return for_each_vector(size, [&](int64_t at, int count) {
      store(row + at, sigmoid(load(row + at, count)), count);
    });
  }
  Vec highest = splat(row[0]), total{};
  for_each_vector(size, [&](int64_t at, int count) {
    highest = lane_numbers() < count ? max(highest, load(row + at, count)) : highest;
  });
  const float top = max_lanes(highest);
  for_each_vector(size, [&](int64_t at, int count) {
    const Vec weight = exp2((load(row + at, count) - top) * kLog2E);
    total += lane_numbers() < count ? weight : Vec{};
    store(row + at, weight, count);
  });
  const float sum = sum_lanes(total);
  for_each_vector(
      size, [&](int64_t at, int count) { store(row + at, load(row + at, count) / sum, count); });
}

// Lists the places of the `count` largest values, largest first. The earliest wins among equal
// ones, and a NaN counts as the largest, as in torch. It overwrites the values, and may overwrite
// the rest of their last vector.
[[gnu::flatten]] inline void take_largest(int32_t* places, int count, float* values, int size) {
  // As integers in the same order, the values leave one that is below them all, to mark those
  // taken.
  constexpr int32_t kTaken = INT32_MIN;
  for (int at = 0; at < size; at += kLanes) {
    const Vec value = load(values + at, lesser(kLanes, size - at));
    const Ints bits = (Ints)value, ordered = bits ^ (Ints)((Words)(bits >> 31) >> 1);
    const Ints key = value == value ? ordered : Ints{} + INT32_MAX;
    store_bits(values + at, lane_numbers() + at < size ? key : Ints{} + kTaken);
  }
  for (int rank = 0; rank < count; ++rank) {
    Ints best = load_bits<Ints>(values), starts{};
    for (int at = kLanes; at < size; at += kLanes) {
      const Ints keys = load_bits<Ints>(values + at);
      starts = keys > best ? Ints{} + at : starts;
      best = keys > best ? keys : best;
    }
    const auto highest = [](Ints keys) {
      const float bits = reduce_lanes(
          (Vec)keys, [](Vec a, Vec b) { return (Vec)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); });
      return load_bits<int32_t>(&bits);
    };
    places[rank] = -highest(best == highest(best) ? -(starts + lane_numbers()) : Ints{} + kTaken);
    const int at = places[rank] / kLanes * kLanes;
    store_bits(values + at, lane_numbers() + at == places[rank] ? Ints{} + kTaken
                                                                : load_bits<Ints>(values + at));
  }
}

}  // namespace backend_plugin::ISA
