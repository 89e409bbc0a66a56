// The gated delta rule and Mamba2's scan, for one request and a run of heads.
#pragma once

#include "recurrent/problem.h"
#include "recurrent/strip.h"

namespace backend_plugin::ISA {

template <typename T, bool kDelta>
class HeadScan {
  using Strip = StateStrip<kDelta>;
  using Row = typename Strip::Row;
  static constexpr int kBlockTokens = 64;  // staged together; every strip then meets them in turn

 public:
  HeadScan(const ScanProblem& problem, const RecurrentTask& task)
      : problem_(problem), task_(task), key_stride_(round_up(problem.key_size, kLanes)) {
    const size_t state =
        size_t{1} * problem.key_size * round_up(problem.value_size, Strip::kColumns);
    strips_ = static_cast<float*>(
        thread_scratch(Scratch::kKernel, (state + 2 * kBlockTokens * key_stride_) * sizeof(float)));
    keys_ = strips_ + state;
    queries_ = keys_ + kBlockTokens * key_stride_;
  }

  void run() {
    const bool one_block = task_.end_token - task_.first_token <= kBlockTokens;
    for (int head = task_.first_part; head < task_.end_part; ++head) {
      const bool staged = one_block && head > task_.first_part && head % problem_.group != 0;
      for (int64_t first = task_.first_token; first < task_.end_token; first += kBlockTokens) {
        const int count = static_cast<int>(lesser<int64_t>(kBlockTokens, task_.end_token - first));
        if (!staged) stage_keys(head / problem_.group, first, count);
        stage_gates(head, first, count);
        for (int column = 0; column < problem_.value_size; column += Strip::kColumns) {
          scan_strip(head, column, first, count);
        }
      }
    }
  }

 private:
  static T* head_of(const HeadTensor& tensor, int64_t token, int head) {
    return static_cast<T*>(tensor.data) + token * tensor.token_stride + head * tensor.head_stride;
  }
  static float element(const RowTensor& tensor, int64_t token, int head) {
    const T lanes[kLanes] = {static_cast<const T*>(tensor.data)[token * tensor.row_stride + head]};
    return load(lanes)[0];
  }
  float* state_of(int32_t slot, int head) const {
    return problem_.state + slot * problem_.slot_stride +
           int64_t{head} * problem_.key_size * problem_.value_size;
  }

  // The delta rule gives the vector this length.
  SIMD_INLINE void stage_vector(float* target, const T* source, float length) const {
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

  [[gnu::noinline, gnu::flatten]] void stage_keys(int key_head, int64_t first, int count) {
    const float query_length = 1.0f / __builtin_sqrtf(static_cast<float>(problem_.key_size));
    for (int index = 0; index < count; ++index) {
      const int offset = index * key_stride_;
      stage_vector(keys_ + offset, head_of(problem_.key, first + index, key_head), 1.0f);
      stage_vector(queries_ + offset, head_of(problem_.query, first + index, key_head),
                   query_length);
    }
  }

  void stage_gates(int head, int64_t first, int count) {
    constexpr float kSoftplusIsLinear = 20.0f;
    for (int index = 0; index < count; ++index) {
      const float dt = element(problem_.dt, first + index, head) + problem_.dt_bias[head];
      const float step = dt > kSoftplusIsLinear ? dt : __builtin_log1pf(__builtin_expf(dt));
      kept_[index] = __builtin_expf(problem_.rate[head] * step);
      strengths_[index] =
          kDelta ? 1.0f / (1.0f + __builtin_expf(-element(problem_.beta, first + index, head)))
                 : step;
    }
  }

  [[gnu::noinline, gnu::flatten]] void scan_strip(int head, int column, int64_t first, int count) {
    const int value_size = problem_.value_size;
    const int columns = lesser(Strip::kColumns, value_size - column);
    const Strip strip{strips_ + column * problem_.key_size, problem_.key_size};
    // In decoding, the time goes into reading states. This is the strip's share of the next one.
    const float* ahead = nullptr;
    if (first == task_.first_token) {
      const float* state = task_.read_slot == kNoSlot ? nullptr : state_of(task_.read_slot, head);
      strip.read(state ? state + column : nullptr, value_size, columns);
      if (state && head + 1 < task_.end_part) ahead = state + (value_size + column) * strip.rows;
    }
    Row recalled = kDelta ? strip.recall(keys_) : Row{};
    for (int index = 0; index < count; ++index) {
      const int64_t token = first + index;
      const Row value = Strip::load_row(head_of(problem_.value, token, head) + column, columns);
      const float kept = kept_[index];
      Row update = value;
      Strip::for_each([&](int vector) {
        if constexpr (kDelta) update.vectors[vector] -= recalled.vectors[vector] * kept;
        update.vectors[vector] *= strengths_[index];
      });
      const float *key = keys_ + index * key_stride_, *query = queries_ + index * key_stride_;
      const float* next_key = index + 1 < count ? key + key_stride_ : key;
      // Tokens lie too far apart for the CPU to guess the next.
      if (index + 1 < count) __builtin_prefetch(head_of(problem_.value, token + 1, head) + column);
      Row out =
          index == 0 && ahead
              ? strip.template advance<true>(kept, key, update, query, next_key, recalled, ahead)
              : strip.template advance<false>(kept, key, update, query, next_key, recalled, ahead);
      if constexpr (!kDelta) {
        Strip::for_each([&](int vector) {
          out.vectors[vector] += value.vectors[vector] * problem_.skip[head];
        });
      }
      Strip::store_row(head_of(problem_.out, token, head) + column, out, columns);
      const int32_t slot = task_.write_slots[token];
      if (slot != kNoSlot) strip.write(state_of(slot, head) + column, value_size, columns);
    }
  }

  const ScanProblem& problem_;
  const RecurrentTask& task_;
  const int key_stride_;
  float* strips_;
  float* keys_;
  float* queries_;
  float kept_[kBlockTokens];
  float strengths_[kBlockTokens];  // of each token's update
};

template <typename T, bool kDelta>
void scan(const ScanProblem& problem, const RecurrentTask& task) {
  HeadScan<T, kDelta>(problem, task).run();
}

}  // namespace backend_plugin::ISA
