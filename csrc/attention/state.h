// One row's running softmax: its weighted values and total weight, both scaled by 2^-exponent.
#pragma once

#include "attention/problem.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// The exponent is a whole number, so rescaling is exact.
class RowState {
 public:
  SIMD_INLINE RowState(float* data, int state_size)
      : values(data), weight_(data + state_size - 2 * kMaxLanes) {}

  float* const values;

  // The total weight is kept per lane, and folded only at the end.
  SIMD_INLINE Vec weight() const { return load(weight_); }
  SIMD_INLINE float exponent() const { return weight_[kMaxLanes]; }
  SIMD_INLINE void add_weight(Vec more) const { store(weight_, weight() + more); }

  SIMD_INLINE void clear() const {
    for (float* at = values; at <= weight_; at += kLanes) store(at, Vec{});
    weight_[kMaxLanes] = kEmptyExponent;
  }

  SIMD_INLINE void raise_exponent(float whole) const {
    const Vec factor = pow2(exponent() - whole);
    for (float* at = values; at <= weight_; at += kLanes) store(at, load(at) * factor);
    weight_[kMaxLanes] = whole;
  }

  SIMD_INLINE void merge(const RowState& later) const {
    const float whole = greater(exponent(), later.exponent());
    const Vec own = pow2(exponent() - whole), other = pow2(later.exponent() - whole);
    const float* from = later.values;
    for (float* at = values; at <= weight_; at += kLanes, from += kLanes) {
      store(at, fma(load(from), other, load(at) * own));
    }
    weight_[kMaxLanes] = whole;
  }

 private:
  // This is finite because merging two empty states subtracts their exponents, and infinities would
  // give a NaN.
  static constexpr float kEmptyExponent = -1e30f;

  float* const weight_;
};

}  // namespace backend_plugin::ISA
