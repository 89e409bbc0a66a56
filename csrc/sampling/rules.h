// Applies a bitmask or penalties to one row of logits.
#pragma once

#include "sampling/blocks.h"
#include "sampling/problem.h"

namespace backend_plugin::ISA {

// The bound on a penalised logit. It is still finite after the lowest temperature, 1e-5.
constexpr float kLargestLogit = 1e33f;

[[gnu::flatten]] inline void mask_row(float* logits, int vocab, const int32_t* bitmask,
                                      int64_t words) {
  const Ints lane_bits = (Ints{} + 1) << lane_numbers();
  for_each_vector(vocab, [=](int64_t at, int count) {
    const int32_t bits = at / 32 < words ? bitmask[at / 32] >> at % 32 : 0;
    store(logits + at, (lane_bits & bits) != 0 ? load(logits + at, count) : splat(kNoLogit), count);
  });
}

SIMD_INLINE Vec penalised(Vec logits, Vec counts, const Penalties& penalties) {
  if (penalties.repetition != 1) {
    Vec x = logits > 0.0f ? logits / penalties.repetition : logits * penalties.repetition;
    x = x > kLargestLogit ? splat(kLargestLogit) : x;
    x = x < -kLargestLogit ? splat(-kLargestLogit) : x;
    logits = logits == kNoLogit ? logits : x;
  }
  return counts > 0.0f ? logits - (counts * penalties.frequency + penalties.presence) : logits;
}

// The logits are gathered into a short array, because a branch on the sign of each would be
// mispredicted, and would keep their cache misses from overlapping.
[[gnu::flatten]] inline void penalise_row(float* logits, int vocab, const Penalties& penalties,
                                          const SeenToken* seen, int64_t count) {
  constexpr int kAtOnce = 256;
  float values[kAtOnce] = {}, counts[kAtOnce] = {};
  int tokens[kAtOnce];
  for (int64_t first = 0; first < count; first += kAtOnce) {
    int size = 0;
    for (int64_t index = first; index < lesser(first + kAtOnce, count); ++index) {
      const SeenToken one = seen[index];
      if (one.token < 0 || one.token >= vocab) continue;
      tokens[size] = one.token;
      values[size] = logits[one.token];
      counts[size++] = static_cast<float>(one.count);
    }
    for (int at = 0; at < size; at += kLanes) {
      store(values + at, penalised(load(values + at), load(counts + at), penalties));
    }
    for (int at = 0; at < size; ++at) logits[tokens[at]] = values[at];
  }
}

}  // namespace backend_plugin::ISA
