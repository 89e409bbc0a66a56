// What the sampling ops hand to their kernels.
#pragma once

#include <cstdint>

namespace backend_plugin {

// The kernels count tokens in float32, which is exact up to here.
constexpr int64_t kLargestVocab = 1 << 24;

// The next three are each a row of a tensor. backend_plugin/core/sampling.py defines the fields.
struct Draw {
  float temperature, top_k, top_p, min_p, uniform;
};

struct Penalties {
  float repetition, frequency, presence;
};

struct SeenToken {
  int32_t token, count;
};

struct Choice {
  int token;
  float best_logit;
};

// Each kernel works on one row of `vocab` logits.
struct SamplingKernels {
  void (*mask)(float* logits, int vocab, const int32_t* bitmask, int64_t words);
  void (*penalise)(float* logits, int vocab, const Penalties&, const SeenToken*, int64_t count);
  Choice (*choose)(float* logits, int vocab, const Draw&, bool keep_processed);
};

}  // namespace backend_plugin
