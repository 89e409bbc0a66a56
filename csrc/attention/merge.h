// Turns a row's sums into its output, and merges them first if several tasks have shared its keys.
#pragma once

#include "attention/state.h"

namespace backend_plugin::ISA {

SIMD_INLINE int head_of_row(const AttentionProblem& problem, const RowBlock& block, int row) {
  return block.kv_head * problem.group + (block.first_row + row) % problem.group;
}

template <typename T>
SIMD_INLINE T* row_in(const HeadTensor& tensor, const AttentionProblem& problem,
                      const RowBlock& block, int row) {
  const int64_t token = block.first_token + (block.first_row + row) / problem.group;
  return static_cast<T*>(tensor.data) + token * tensor.token_stride +
         head_of_row(problem, block, row) * tensor.head_stride;
}

// Returns what a row's weighted values are multiplied by in the end.
SIMD_INLINE float normaliser(const AttentionProblem& problem, const RowBlock& block, int row,
                             Vec weights, float exponent) {
  float weight = sum_lanes(weights);
  if (problem.sinks) {
    weight += __builtin_exp2f(problem.sinks[head_of_row(problem, block, row)] * kLog2E - exponent);
  }
  return 1.0f / weight;
}

// Writes kMergeColumns of the row's output, from `column` on.
template <typename T>
[[gnu::flatten]] void merge_attention(const AttentionProblem& problem, const RowBlock& block,
                                      int row, int column) {
  constexpr int kVectors = kMergeColumns / kLanes;
  const int columns = lesser(kMergeColumns, problem.cache.value_size - column);
  Vec sums[kVectors] = {}, weight{};
  float exponent = kEmptyExponent;
  float* partial = block.partials + int64_t{row} * problem.state_size;
  for (int segment = block.first_shared - 1; segment < block.end_segment; ++segment) {
    const RowState later(partial, problem.state_size);
    const Rescaling rescaling = rescale_for(exponent, later.exponent());
    weight = rescaling.add(weight, later.weight());
    SIMD_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      if (vector * kLanes >= columns) continue;
      sums[vector] = rescaling.add(sums[vector], load(later.values + column + vector * kLanes));
    }
    partial += int64_t{block.rows} * problem.state_size;
  }
  const float factor = normaliser(problem, block, row, weight, exponent);
  T* out = row_in<T>(problem.out, problem, block, row) + column;
  for_each_vector(
      columns, [&](int64_t at, int count) { store(out + at, sums[at / kLanes] * factor, count); });
}

}  // namespace backend_plugin::ISA
