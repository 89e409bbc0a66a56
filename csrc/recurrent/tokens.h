// Stages a block of one head's tokens for the scans: it converts their keys and queries to float32,
// and computes their gates.
#pragma once

#include "recurrent/problem.h"
#include "recurrent/strip.h"
#include "simd/math.h"

namespace backend_plugin::ISA {

// A strip is brought into the L1 cache once for this many tokens. With keys of 128, their staged
// keys and queries take 64 KiB of the L2 cache.
constexpr int kScanBlockTokens = 64;

// The `index` that the methods take counts tokens from the start of the block. With kByRow,
// each row of the state decays at its own pace, as in Kimi's delta rule.
template <typename T, bool kDelta, bool kByRow, typename Row>
class StagedTokens {
  static constexpr int kVectorsPerToken = kByRow ? 4 : 2;

 public:
  static int floats_needed(const ScanProblem& problem) {
    return kVectorsPerToken * kScanBlockTokens * round_up(problem.key_size, kLanes);
  }

  StagedTokens(const ScanProblem& problem, float* memory)
      : problem_(problem), key_stride_(round_up(problem.key_size, kLanes)), vectors_(memory) {}

  [[gnu::noinline, gnu::flatten]] void stage(int head, int64_t first, int count) {
    const int key_head = head / problem_.group;
    const bool same_keys = first == first_ && key_head == head_ / problem_.group;
    head_ = head;
    first_ = first;
    if (!same_keys) stage_vectors(key_head, count);
    // Each token's gates lie in a cache line of their own. Reading them all first overlaps the
    // misses.
    T dts[kScanBlockTokens], betas[kScanBlockTokens];
    for (int index = 0; index < count; ++index) {
      if constexpr (kByRow) stage_row_decays(index);
      dts[index] = *head_of(problem_.dt, index, head);
      if constexpr (kDelta) betas[index] = beta(index);
    }
    for_each_vector(count, [&](int64_t at, int lanes) {
      const Vec step = softplus(load(dts + at, lanes) + *of_head(problem_.dt_bias));
      // With kByRow, the recall key already holds the decay.
      store(kept_ + at, kByRow ? splat(1) : exp2(*of_head(problem_.rate) * step * kLog2E));
      store(strengths_ + at,
            kDelta ? sigmoid(load(betas + at, lanes)) * problem_.beta_scale : step);
    });
  }

  SIMD_INLINE float* key(int index) const {
    return vectors_ + kVectorsPerToken * index * key_stride_;
  }
  SIMD_INLINE float* query(int index) const { return key(index) + key_stride_; }
  // The key with which the delta rule reads the state as it was before the token's decay.
  SIMD_INLINE float* recall_key(int index) const {
    return key(index) + (kByRow ? 2 * key_stride_ : 0);
  }
  // What StateStrip::advance takes as `kept`, for a strip that begins at `row`.
  SIMD_INLINE auto kept(int index, int row) const {
    if constexpr (kByRow) {
      return key(index) + 3 * key_stride_ + row;
    } else {
      return kept_[index];
    }
  }

  // Successive tokens lie too far apart for the hardware prefetcher to follow them.
  SIMD_INLINE void prefetch(int index, int column) const {
    fetch_elements(head_of(problem_.value, index, head_) + column, Row::kColumns);
    fetch_elements(head_of(problem_.out, index, head_) + column, Row::kColumns);
  }

  // Returns the vector whose outer product with the key is added to the state. `recalled` is
  // recall_key . state, which only the delta rule uses.
  SIMD_INLINE Row update(int index, int column, const Row& recalled) const {
    Row update = value(index, column);
    Row::for_each([&](int vector) {
      if constexpr (kDelta) update.vectors[vector] -= recalled.vectors[vector] * kept_[index];
      update.vectors[vector] *= strengths_[index];
    });
    return update;
  }

  // `out` is query . state, after the update.
  SIMD_INLINE void write_output(int index, int column, Row out) const {
    if constexpr (!kDelta) {
      const Row x = value(index, column);
      Row::for_each([&](int at) { out.vectors[at] += x.vectors[at] * problem_.skip[head_]; });
    }
    out.write(head_of(problem_.out, index, head_) + column, columns_from(column));
  }

  SIMD_INLINE int columns_from(int column) const {
    return lesser(Row::kColumns, problem_.value_size - column);
  }

 private:
  T* head_of(const HeadTensor& tensor, int index, int head) const {
    return static_cast<T*>(tensor.data) + (first_ + index) * tensor.token_stride +
           head * tensor.head_stride;
  }
  const float* of_head(const RowTensor& tensor) const {
    return static_cast<const float*>(tensor.data) + head_ * tensor.row_stride;
  }
  T beta(int index) const {
    const RowTensor& tensor = problem_.beta;
    return static_cast<const T*>(tensor.data)[(first_ + index) * tensor.row_stride + head_];
  }
  SIMD_INLINE Row value(int index, int column) const {
    return Row::read(head_of(problem_.value, index, head_) + column, columns_from(column));
  }

  void stage_row_decays(int index) const {
    const T* dt = head_of(problem_.dt, index, head_);
    const float *rate = of_head(problem_.rate), *dt_bias = of_head(problem_.dt_bias);
    for_each_vector(problem_.key_size, [&](int64_t at, int count) {
      const Vec step = softplus(load(dt + at, count) + load(dt_bias + at, count));
      const Vec share = exp2(load(rate + at, count) * step * kLog2E);
      store(kept(index, 0) + at, share);
      store(recall_key(index) + at, load(key(index) + at) * share);
    });
  }

  void stage_vectors(int key_head, int count) const {
    const float query_length = 1.0f / __builtin_sqrtf(static_cast<float>(problem_.key_size));
    for (int index = 0; index < count; ++index) {
      if (constexpr int kAhead = 6; index + kAhead < count) {
        fetch_elements(head_of(problem_.key, index + kAhead, key_head), problem_.key_size);
        fetch_elements(head_of(problem_.query, index + kAhead, key_head), problem_.key_size);
      }
      stage_vector(key(index), head_of(problem_.key, index, key_head), 1.0f);
      stage_vector(query(index), head_of(problem_.query, index, key_head), query_length);
    }
  }

  // Converts a key or a query to float32. The delta rule also scales it to `length`.
  void stage_vector(float* target, const T* source, float length) const {
    constexpr float kEpsilon = 1e-6f;
    Vec squares{};
    for_each_vector(problem_.key_size, [&](int64_t at, int count) {
      const Vec value = load(source + at, count);
      store(target + at, value);
      if constexpr (kDelta) squares = fma(value, value, squares);
    });
    if constexpr (kDelta) {
      const float scale = length / __builtin_sqrtf(sum_lanes(squares) + kEpsilon);
      for (int at = 0; at < key_stride_; at += kLanes)
        store(target + at, load(target + at) * scale);
    }
  }

  const ScanProblem& problem_;
  const int key_stride_;
  float* const vectors_;  // [token][key, query, and with kByRow recall key, kept][key_stride_]
  int head_ = 0;
  int64_t first_ = -1;
  float kept_[kScanBlockTokens];
  float strengths_[kScanBlockTokens];  // of each token's update
};

}  // namespace backend_plugin::ISA
