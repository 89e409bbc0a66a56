// A row of logits, cut into blocks. The first pass over the row notes each block's maximum, so that
// later passes can skip the blocks in which no token survives truncation.
#pragma once

#include "simd/vec.h"

namespace backend_plugin::ISA {

// A block is long enough that reducing its lanes costs little, and short enough that a top-k of 50
// skips nine tenths of a vocabulary of 150,000.
constexpr int kLogitBlock = 256;
constexpr float kNoLogit = -__builtin_inff();

struct BlockedRow {
  const float* values;
  int blocks;
  const float* last_block;  // padded to full length, so it may be a copy
  const float* peaks;       // no value exceeds its block's peak; null if these are not known

  SIMD_INLINE const float* block(int index) const {
    return index == blocks - 1 ? last_block : values + index * kLogitBlock;
  }

  // Calls body(index, values) for each block that may hold a value of at least `floor`.
  template <typename Body>
  SIMD_INLINE void for_each_block(float floor, const Body& body) const {
    for (int index = 0; index < blocks; ++index) {
      if (peaks == nullptr || peaks[index] >= floor) body(index, block(index));
    }
  }
};

// Pads `values` in place to a whole number of blocks.
SIMD_INLINE BlockedRow pad_to_blocks(float* values, int size) {
  const int blocks = ceil_div(size, kLogitBlock);
  for (int at = size; at < blocks * kLogitBlock; ++at) values[at] = kNoLogit;
  return {values, blocks, values + (blocks - 1) * kLogitBlock, nullptr};
}

// The room that a value for each block takes, once it is padded to whole blocks itself.
SIMD_INLINE int floats_for_peaks(int vocab) {
  return round_up(ceil_div(vocab, kLogitBlock), kLogitBlock);
}

struct SurveyedRow {
  BlockedRow logits;
  BlockedRow peaks;  // the peaks of `logits`, as a row of their own
  int vocab;
  float best;
  int first_nan;  // or -1. If there is one, `peaks` and `best` mean nothing.
};

// `scratch` has room for kLogitBlock + floats_for_peaks(vocab) floats, and must outlive the result.
inline SurveyedRow survey_row(const float* logits, int vocab, float* scratch) {
  const int blocks = ceil_div(vocab, kLogitBlock), last = (blocks - 1) * kLogitBlock;
  float* peaks = scratch + kLogitBlock;
  __builtin_memcpy(scratch, logits + last, (vocab - last) * sizeof(float));
  pad_to_blocks(scratch, vocab - last);
  const BlockedRow row{logits, blocks, scratch, peaks};

  // A maximum may drop a NaN, but a sum cannot. Only infinities of both signs raise a false alarm.
  Vec alarm{};
  float best = kNoLogit;
  for (int index = 0; index < blocks; ++index) {
    const float* block = row.block(index);
    Vec peak = load(block), sum = peak;
    SIMD_UNROLL for (int at = kLanes; at < kLogitBlock; at += kLanes) {
      const Vec x = load(block + at);
      peak = max(peak, x);
      sum += x;
    }
    alarm += sum;
    peaks[index] = max_lanes(peak);
    best = greater(best, peaks[index]);
  }
  int first_nan = -1;
  if (__builtin_isnan(sum_lanes(alarm))) {
    for (int token = 0; token < vocab && first_nan < 0; ++token) {
      if (__builtin_isnan(logits[token])) first_nan = token;
    }
  }
  return {row, pad_to_blocks(peaks, blocks), vocab, best, first_nan};
}

}  // namespace backend_plugin::ISA
