// One row's running softmax: its weighted values and total weight, both scaled by 2^-exponent.
#pragma once

#include "attention/problem.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// The exponent of sums that have no term yet. It is finite because exponents get subtracted.
constexpr float kEmptyExponent = -1e30f;

// The factors that bring earlier sums and later ones to a common exponent. Exponents are whole
// numbers, so this is exact.
struct Rescaling {
  float earlier;
  float later;

  SIMD_INLINE bool is_needed() const { return earlier != later; }
  SIMD_INLINE Vec add(Vec sums, Vec more) const { return fma(more, splat(later), sums * earlier); }
};

// Also sets `exponent` to the common one. Empty sums are zeros, and need no factor.
SIMD_INLINE Rescaling rescale_for(float& exponent, float later) {
  const float earlier = exponent;
  exponent = greater(earlier, later);
  if (earlier == later || lesser(earlier, later) == kEmptyExponent) return {1, 1};
  return {pow2(earlier - exponent)[0], pow2(later - exponent)[0]};
}

class RowState {
 public:
  SIMD_INLINE RowState(float* data, int state_size)
      : values(data), weight_(data + state_size - 2 * kMaxLanes) {}

  float* const values;

  // The total weight is kept per lane, and folded only at the end.
  SIMD_INLINE Vec weight() const { return load(weight_); }
  SIMD_INLINE float exponent() const { return weight_[kMaxLanes]; }

  // The caller must add the same terms' values with the rescaling that this returns.
  SIMD_INLINE Rescaling add_weight(Vec more, float exponent) const {
    const Rescaling rescaling = rescale_for(weight_[kMaxLanes], exponent);
    store(weight_, rescaling.add(weight(), more));
    return rescaling;
  }

  SIMD_INLINE void clear() const {
    for (float* at = values; at <= weight_; at += kLanes) store(at, Vec{});
    weight_[kMaxLanes] = kEmptyExponent;
  }

  SIMD_INLINE void merge(const RowState& later) const {
    const Rescaling rescaling = add_weight(later.weight(), later.exponent());
    const float* from = later.values;
    for (float* at = values; at < weight_; at += kLanes, from += kLanes) {
      store(at, rescaling.add(load(at), load(from)));
    }
  }

 private:
  float* const weight_;
};

}  // namespace backend_plugin::ISA
